// Formats messages and throws errors. A caller's mistake is a std::invalid_argument, whose text
// names the function, the rule, the value and the remedy.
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

/// An argument of the wrong type. Python shows it as TypeError, and any other
/// std::invalid_argument as ValueError.
struct WrongType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// How a message names the option that accepts a run which is not reproducible.
inline constexpr std::string_view kCheckOff = "check=False (in C++, .check = false)";

/// The formatting behind text() and fail(). It is not inline, so that fmt's formatters are
/// compiled only once.
std::string vtext(fmt::string_view format, fmt::format_args args);

/// Formats a string as fmt::format does.
template <typename... Args>
std::string text(fmt::format_string<const Args&...> format, const Args&... args) {
  return vtext(format.get(), fmt::make_format_args(args...));
}

/// Throws an `Error` with the formatted message.
template <typename Error = std::invalid_argument, typename... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) {
  throw Error(vtext(format.get(), fmt::make_format_args(args...)));
}

/// Calls fail() unless `condition` holds. The arguments are evaluated either way, so use `if` and
/// fail() where one of them is costly.
template <typename Error = std::invalid_argument, typename... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... args) {
  if (!condition) [[unlikely]] {
    fail<Error>(format, args...);
  }
}

/// Returns `value` if it lies in [low, high]. Otherwise it throws std::invalid_argument, which
/// names the function `who` and its argument `name`.
int64_t in_range(std::string_view who, std::string_view name, int64_t value, int64_t low,
                 int64_t high);

/// Makes untrusted text safe to print. Control characters and invalid UTF-8 become \xNN, so that a
/// file's contents cannot send commands to a terminal.
std::string printable(std::string_view raw);

}  // namespace samestep
