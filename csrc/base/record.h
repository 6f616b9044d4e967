// A flat JSON object of integers and strings: the form of states, settings and trace lines.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace samestep {

/// Named values, in the sequence in which they were added or parsed.
class Record {
 public:
  struct Field {
    std::string name;
    /// A string's contents, or the text of a number or literal.
    std::string value;
    /// Whether the value is written as a JSON string.
    bool quoted = true;
  };

  /// Reads one object, with any white space and an optional byte-order mark. Throws
  /// std::invalid_argument if it is malformed or nested, repeats a name or has over 256 fields. The
  /// error holds only the reason, such as "it has the field x twice", for the caller to quote.
  /// With `nested`, the text of an inner object or array becomes its field's value, unchecked.
  static Record parse(std::string_view json, bool nested = false);

  /// Appends a field and returns this record. The name must not be in use; that is not checked.
  Record& add(std::string name, std::string value);
  Record& add(std::string name, int64_t value);

  const std::vector<Field>& fields() const { return fields_; }
  bool has(std::string_view name) const { return find(name) != nullptr; }
  /// The field's value as text; empty if there is no such field.
  const std::string& get(std::string_view name) const;
  /// The field's value as a number. Throws as parse() does if the field is missing or does not hold
  /// a 64-bit integer.
  int64_t integer(std::string_view name) const;

  /// The record as one line of JSON, with no white space between the fields.
  std::string json() const;

 private:
  const Field* find(std::string_view name) const;

  std::vector<Field> fields_;
};

/// The text of each item of a JSON array. What lies inside an item is not checked. Throws as
/// Record::parse() does if the array itself is malformed.
std::vector<std::string_view> parse_items(std::string_view json);

/// The value of `digits`, or nothing unless all of it is one decimal integer that fits `Integer`.
template <typename Integer>
std::optional<Integer> parse_integer(std::string_view digits) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  return error == std::errc() && end == digits.end() ? std::optional(value) : std::nullopt;
}

}  // namespace samestep
