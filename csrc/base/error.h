// Formatting, and the errors that a caller's mistake gets: std::invalid_argument.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace samestep {

/// The operating system refused to read or write a file. `code` is its errno.
struct FileError : std::runtime_error {
  FileError(const std::string& what, int number) : std::runtime_error(what), code(number) {}
  int code;
};

/// A caller's mistake that Python shows as TypeError, where others are ValueError.
struct WrongType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// Out of line, so that fmt's formatters are compiled once.
std::string vtext(fmt::string_view format, fmt::format_args args);

template <typename... Args>
std::string text(fmt::format_string<const Args&...> format, const Args&... args) {
  return vtext(format.get(), fmt::make_format_args(args...));
}

template <typename Error = std::invalid_argument, typename... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) {
  throw Error(vtext(format.get(), fmt::make_format_args(args...)));
}

template <typename Error = std::invalid_argument, typename... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... args) {
  if (!condition) [[unlikely]] {
    fail<Error>(format, args...);
  }
}

/// Returns `value` if it lies in [low, high].
int64_t in_range(std::string_view who, std::string_view name, int64_t value, int64_t low,
                 int64_t high);

/// Text from a file, with control characters escaped so that a terminal shows it as text.
std::string printable(std::string_view raw);

}  // namespace samestep
