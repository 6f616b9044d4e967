#include "base/record.h"

#include <algorithm>

#include "base/error.h"

namespace samestep {
namespace {

/// Each new field is compared with all earlier ones, so without a limit a hostile line would
/// take quadratic time.
constexpr size_t kMaxFields = 256;
constexpr std::string_view kSpace = " \t\r\n";

/// Reads the tokens of a flat JSON object from left to right.
class Parser {
 public:
  explicit Parser(std::string_view json) : rest_(json), size_(json.size()) {
    if (rest_.starts_with("\xEF\xBB\xBF")) {
      rest_.remove_prefix(3);
    }
  }

  /// Skips white space, and returns whether nothing is left.
  bool at_end() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(kSpace)));
    return rest_.empty();
  }

  /// Consumes the next character after white space if it is `wanted`, and returns whether it was.
  bool take(char wanted) {
    const bool found = !at_end() && rest_.front() == wanted;
    rest_.remove_prefix(found ? 1 : 0);
    return found;
  }

  /// Unless `found`, throws an error that says `what` was expected at this byte.
  void expect(bool found, std::string_view what) const {
    require(found, "it is not a flat JSON object: expected {} at byte {} of {}", what,
            size_ - rest_.size(), size_);
  }

  /// Reads the rest of a string whose opening quote has been taken.
  std::string string() {
    std::string out;
    for (char c = next(); c != '"'; c = next()) {
      if (c == '\\') {
        unescape(out);
      } else {
        out += c;
      }
    }
    return out;
  }

  /// Reads an unquoted value as text. Record::integer() checks later whether it is a number.
  std::string literal() {
    const std::string_view token = rest_.substr(0, rest_.find_first_of(" \t\r\n,{}[]\":"));
    expect(!token.empty(), "a number or a string");
    rest_.remove_prefix(token.size());
    return std::string(token);
  }

  /// Reads any value as the text that stands for it.
  std::string_view raw() {
    at_end();
    const std::string_view start = rest_;
    size_t depth = 0;
    do {
      if (take('"')) {
        string();
      } else if (take('{') || take('[')) {
        ++depth;
      } else if (depth > 0 && (take('}') || take(']'))) {
        --depth;
      } else if (depth == 0 || !(take(',') || take(':'))) {
        literal();
      }
    } while (depth > 0);
    return start.substr(0, start.size() - rest_.size());
  }

 private:
  char next() {
    expect(!rest_.empty(), "the rest of a string");
    const char c = rest_.front();
    rest_.remove_prefix(1);
    return c;
  }

  /// Reads the four digits of a \u escape.
  uint32_t code_unit() {
    uint32_t unit = 0;
    const char* first = rest_.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
    expect(rest_.size() >= 4 && std::from_chars(first, first + 4, unit, 16).ptr == first + 4,
           "four hexadecimal digits");
    rest_.remove_prefix(4);
    return unit;
  }

  /// Reads an escape whose backslash has been taken, and appends its character to `out`.
  void unescape(std::string& out) {
    const char kind = next();
    if (kind != 'u') {
      const size_t which = std::string_view(R"("\/bfnrt)").find(kind);
      expect(which != std::string_view::npos, "an escape");
      out += std::string_view("\"\\/\b\f\n\r\t")[which];
      return;
    }
    uint32_t point = code_unit();
    // JSON writes a character above U+FFFF as two escapes, a high surrogate and then a low one.
    if (point >> 10 == 0x36 && rest_.starts_with("\\u")) {
      rest_.remove_prefix(2);
      point = 0x10000 + ((point & 0x3FF) << 10) + (code_unit() & 0x3FF);
    }
    // Encode the character as UTF-8: a lead byte, then `extra` bytes of six bits each.
    const int extra =
        (point >= 0x80 ? 1 : 0) + (point >= 0x800 ? 1 : 0) + (point >> 16 != 0 ? 1 : 0);
    out += static_cast<char>(extra == 0 ? point : (0xFF80U >> extra) | (point >> (6 * extra)));
    for (int i = extra - 1; i >= 0; --i) {
      out += static_cast<char>(0x80 | ((point >> (6 * i)) & 0x3F));
    }
  }

  std::string_view rest_;
  size_t size_;
};

/// Appends `value` to `out` as a JSON string.
void append_quoted(std::string& out, std::string_view value) {
  out += '"';
  for (const char c : value) {
    if (static_cast<unsigned char>(c) < 0x20) {
      out += text("\\u{:04x}", static_cast<int>(c));
      continue;
    }
    if (c == '"' || c == '\\') {
      out += '\\';
    }
    out += c;
  }
  out += '"';
}

}  // namespace

std::vector<std::string_view> parse_items(std::string_view json) {
  Parser parser(json);
  std::vector<std::string_view> items;
  parser.expect(parser.take('['), "'['");
  while (!parser.take(']')) {
    parser.expect(items.empty() || parser.take(','), "',' or ']'");
    items.push_back(parser.raw());
  }
  parser.expect(parser.at_end(), "nothing more");
  return items;
}

Record Record::parse(std::string_view json, bool nested) {
  Parser parser(json);
  Record record;
  parser.expect(parser.take('{'), "'{'");
  for (bool more = !parser.take('}'); more; more = !parser.take('}')) {
    parser.expect(record.fields_.empty() || parser.take(','), "',' or '}'");
    parser.expect(parser.take('"') && record.fields_.size() < kMaxFields, "a field's name");
    Field field{.name = parser.string(), .value = {}};
    if (record.has(field.name)) {
      fail("it has the field {} twice", printable(field.name));
    }
    parser.expect(parser.take(':'), "':'");
    field.quoted = parser.take('"');
    if (field.quoted) {
      field.value = parser.string();
    } else {
      field.value = nested ? std::string(parser.raw()) : parser.literal();
    }
    record.fields_.push_back(std::move(field));
  }
  parser.expect(parser.at_end(), "nothing more");
  return record;
}

Record& Record::add(std::string name, std::string value) {
  fields_.push_back({.name = std::move(name), .value = std::move(value)});
  return *this;
}

Record& Record::add(std::string name, int64_t value) {
  fields_.push_back({.name = std::move(name), .value = std::to_string(value), .quoted = false});
  return *this;
}

const Record::Field* Record::find(std::string_view name) const {
  const auto field = std::ranges::find(fields_, name, &Field::name);
  return field == fields_.end() ? nullptr : &*field;
}

const std::string& Record::get(std::string_view name) const {
  // It is never destroyed, so that the destructors of static objects can still call this.
  static const std::string* const none = new std::string();
  const Field* field = find(name);
  return field != nullptr ? field->value : *none;
}

int64_t Record::integer(std::string_view name) const {
  require(has(name), "it has no field {}", name);
  const auto value = parse_integer<int64_t>(get(name));
  if (!value) {
    fail("its {} must be a 64-bit integer; got {}", name, printable(get(name)));
  }
  return *value;
}

std::string Record::json() const {
  std::string out = "{";
  // An op-level trace writes hundreds of lines in a step, and most fit without growing.
  out.reserve(256);
  for (const Field& field : fields_) {
    out += out.size() > 1 ? "," : "";
    append_quoted(out, field.name);
    out += ':';
    if (field.quoted) {
      append_quoted(out, field.value);
    } else {
      out += field.value;
    }
  }
  out += '}';
  return out;
}

}  // namespace samestep
