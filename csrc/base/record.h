// A flat JSON object of integers and strings: the form of states, settings and trace lines.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace samestep {

class Record {
 public:
  struct Field {
    std::string name;
    /// A string's contents, or the text of a number or literal.
    std::string value;
    bool quoted = true;
  };

  /// Accepts a byte-order mark and any white space. Throws std::invalid_argument with the reason
  /// alone, for the caller to put in context.
  static Record parse(std::string_view json);

  Record& add(std::string name, std::string value);
  Record& add(std::string name, int64_t value);

  const std::vector<Field>& fields() const { return fields_; }
  bool has(std::string_view name) const { return find(name) != nullptr; }
  /// The field's value as text; empty if there is no such field.
  const std::string& get(std::string_view name) const;
  /// Throws as parse() does if the field is missing or is no 64-bit integer.
  int64_t integer(std::string_view name) const;

  /// One line.
  std::string json() const;

 private:
  const Field* find(std::string_view name) const;

  std::vector<Field> fields_;
};

/// The value of `digits`, if all of it is one decimal integer that `Integer` holds.
template <typename Integer>
std::optional<Integer> parse_integer(std::string_view digits);

}  // namespace samestep
