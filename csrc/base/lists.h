// Makes vectors and texts from ranges, which C++20's ranges do not do by themselves.
#pragma once

#include <fmt/ranges.h>

#include <functional>
#include <iterator>
#include <ranges>
#include <sstream>
#include <vector>

namespace samestep {

/// The result of `function` for each item, in turn. It may also be a pointer to a member.
template <typename Range, typename Function>
auto transformed(const Range& items, const Function& function) {
  std::vector<std::remove_cvref_t<decltype(std::invoke(function, *items.begin()))>> results;
  results.reserve(items.size());
  for (const auto& item : items) {
    results.push_back(std::invoke(function, item));
  }
  return results;
}

/// Adds the items to the end of `list`.
template <typename Item, typename Range>
void append(std::vector<Item>& list, const Range& items) {
  list.insert(list.end(), items.begin(), items.end());
}

/// The items as one text, such as "2,3".
template <typename Range>
std::string joined(const Range& items, std::string_view separator = " ") {
  return fmt::to_string(fmt::join(items, separator));
}

/// The words of a text, which white space separates.
inline std::vector<std::string> words_of(const std::string& line) {
  std::istringstream in(line);
  return {std::istream_iterator<std::string>(in), {}};
}

}  // namespace samestep
