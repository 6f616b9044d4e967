#include "order/history.h"

#include <samestep/order/order.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/hash.h"

namespace samestep {
namespace {

using Kind = Change::Kind;

/// In the sequence of Change::Kind.
constexpr std::array<std::string_view, 4> kKinds{"seek", "mix", "batch", "across"};

/// Returns the text before the next `separator`, and moves `rest` past that separator.
std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view first = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(first.size() + 1, rest.size()));
  return first;
}

template <typename Number>
std::vector<Number> numbers_in(std::string_view list) {
  std::vector<Number> numbers;
  while (!list.empty()) {
    const std::string_view digits = take_until(list, ',');
    const char* begin = std::to_address(digits.begin());
    const auto [end, error] = std::from_chars(begin, begin + digits.size(), numbers.emplace_back());
    if (error != std::errc() || end != begin + digits.size() || numbers.back() < 0 ||
        (std::is_integral_v<Number> && numbers.back() > Number{kMaxSize})) {
      fail(R"(its changes hold "{}" in place of a number)", printable(digits.substr(0, 40)));
    }
  }
  return numbers;
}

Change parse_change(std::string_view rest) {
  const std::string_view whole = rest;
  const auto kind = std::ranges::find(kKinds, take_until(rest, ' ')) - kKinds.begin();
  const std::vector<int64_t> cursor = numbers_in<int64_t>(take_until(rest, ' '));
  Change change{.kind = static_cast<Kind>(kind),
                .numbers = numbers_in<int64_t>(take_until(rest, ' '))};
  change.weights = numbers_in<double>(rest);
  const size_t count = change.numbers.size();
  const bool fits = change.kind == Kind::Mix
                        ? count > 0 && change.weights.size() == count
                        : change.weights.empty() && count == (change.kind == Kind::Seek ? 2U : 1U);
  if (std::cmp_equal(kind, kKinds.size()) || cursor.size() != 2 || !fits ||
      (change.kind == Kind::Batch && change.numbers[0] == 0)) {
    fail(R"(its changes hold "{}", which is no change)", printable(whole.substr(0, 40)));
  }
  change.epoch = cursor[0];
  change.position = cursor[1];
  return change;
}

}  // namespace

std::string Change::describe() const {
  const std::string where = text("epoch {}, position {}: ", epoch, position);
  switch (kind) {
    case Kind::Seek:
      return where + text("seek to epoch {}, position {}", numbers[0], numbers[1]);
    case Kind::Mix:
      return where + fmt::format("weights {} for sources of {} samples", weights, numbers);
    case Kind::Batch:
      return where + text("global batch {}", numbers[0]);
    default:
      return where + (numbers[0] == 0 ? "steps end with their epoch" : "steps run across epochs");
  }
}

History History::parse(std::string_view changes) {
  History history;
  while (!changes.empty()) {
    history.append(parse_change(take_until(changes, ';')));
  }
  return history;
}

void History::append(Change change) {
  const std::string own =
      fmt::format("{} {},{} {}{}{}", kKinds[static_cast<size_t>(change.kind)], change.epoch,
                  change.position, fmt::join(change.numbers, ","),
                  change.weights.empty() ? "" : " ", fmt::join(change.weights, ","));
  text_ += (text_.empty() ? "" : ";") + own;
  hashes_.push_back(absorb(hash(), hash_text(own)));
  by_kind_[static_cast<size_t>(change.kind)].push_back(changes_.size());
  changes_.push_back(std::move(change));
}

bool History::add(Change change) {
  if (change.kind != Kind::Seek) {
    const auto last = [&] {
      return of_kind(change.kind).empty() ? nullptr : &changes_[of_kind(change.kind).back()];
    };
    const auto overtaken = [&](const Change& other) {
      return other.kind == change.kind && other.after(change.epoch, change.position);
    };
    // Changes of one kind are in the sequence of their positions, so the last tells for all.
    const bool dropped = last() != nullptr && overtaken(*last());
    if (dropped) {
      for (Change& other : std::exchange(*this, {}).changes_) {
        if (!overtaken(other)) {
          append(std::move(other));
        }
      }
    }
    if (last() != nullptr && last()->numbers == change.numbers &&
        last()->weights == change.weights) {
      return dropped;
    }
  }
  append(std::move(change));
  return true;
}

std::optional<int64_t> History::global_batch() const {
  const std::vector<size_t>& own = of_kind(Kind::Batch);
  return own.empty() ? std::nullopt : std::optional(changes_[own.back()].numbers[0]);
}

bool History::across(int64_t epoch, int64_t position) const {
  const std::vector<size_t>& own = of_kind(Kind::Across);
  const auto last = std::ranges::find_if(
      own.rbegin(), own.rend(), [&](size_t i) { return !changes_[i].after(epoch, position); });
  return last != own.rend() && changes_[*last].numbers[0] != 0;
}

}  // namespace samestep
