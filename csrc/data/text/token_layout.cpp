#include "data/text/token_layout.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/record.h"

namespace samestep {
namespace {

/// Item `i` of an array that need not be aligned.
template <typename Number>
Number item(std::string_view array, int64_t i = 0) {
  Number value = 0;
  std::memcpy(&value, std::to_address(array.begin()) + (i * int64_t{sizeof value}), sizeof value);
  return value;
}

/// Removes `count` items of `bytes` each from the start of `rest`, and returns them.
std::string_view take_items(std::string_view& rest, std::string_view field, uint64_t count,
                            size_t bytes) {
  require(count <= rest.size() / bytes, "its {} needs {} x {} bytes, and only {} are left", field,
          count, bytes, rest.size());
  const std::string_view taken = rest.substr(0, count * bytes);
  rest.remove_prefix(taken.size());
  return taken;
}

template <typename Number>
Number take_number(std::string_view& rest, std::string_view field) {
  return item<Number>(take_items(rest, field, 1, sizeof(Number)));
}

/// The text between `open` and `close` that follows `key` in the dict of a .npy header.
std::string_view npy_field(std::string_view header, std::string_view key, char open,
                           std::string_view close) {
  const size_t name = header.find(text("'{}'", key));
  const size_t begin =
      name == std::string_view::npos ? name : header.find(open, name + key.size() + 2);
  const size_t end =
      begin == std::string_view::npos ? begin : header.find_first_of(close, begin + 1);
  require(end != std::string_view::npos, "its header has no {}", key);
  return header.substr(begin + 1, end - begin - 1);
}

std::vector<int64_t> npy_shape(std::string_view header) {
  std::string digits(npy_field(header, "shape", '(', ")"));
  std::erase(digits, ' ');
  std::vector<int64_t> shape;
  for (std::string_view rest = digits; !rest.empty() && shape.size() < 3;) {
    const size_t comma = std::min(rest.find(','), rest.size());
    shape.push_back(parse_integer<int64_t>(rest.substr(0, comma)).value_or(-1));
    rest.remove_prefix(std::min(comma + 1, rest.size()));
  }
  require((shape.size() == 1 || shape.size() == 2) && std::ranges::min(shape) >= 0,
          "its shape must be (tokens) or (documents, tokens); got ({})",
          printable(digits.substr(0, 40)));
  return shape;
}

template <typename Token>
void widen(std::string_view data, int64_t first, int64_t count, int64_t* out) {
  for (int64_t i = 0; i < count; ++i) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 token is a number.
    out[i] = static_cast<int64_t>(item<Token>(data, first + i));
  }
}

template <typename Token>
constexpr TokenType type_of(std::string_view name) {
  return {.name = name,
          .bytes = sizeof(Token),
          .is_signed = std::is_signed_v<Token>,
          .widen = widen<Token>};
}

constexpr std::array kTokenTypes{type_of<uint8_t>("uint8"),   type_of<uint16_t>("uint16"),
                                 type_of<uint32_t>("uint32"), type_of<uint64_t>("uint64"),
                                 type_of<int8_t>("int8"),     type_of<int16_t>("int16"),
                                 type_of<int32_t>("int32"),   type_of<int64_t>("int64")};

}  // namespace

TokenType token_type(std::string_view name) {
  const auto* const found = std::ranges::find(kTokenTypes, name, &TokenType::name);
  require(found != kTokenTypes.end(),
          R"(TokenFiles: dtype must be an integer type; got "{}". Pass "uint16" or "int32", say.)",
          printable(name));
  return *found;
}

TokenLayout TokenLayout::raw(std::string_view data, TokenType type) {
  require(std::ssize(data) % type.bytes == 0,
          "its size of {} bytes is no whole number of {} tokens", data.size(), type.name);
  TokenLayout layout;
  layout.type_ = type;
  layout.data_ = data;
  return layout;
}

TokenLayout TokenLayout::npy(std::string_view file) {
  require(take_items(file, "magic", 6, 1) == "\x93NUMPY", "its magic is not that of a .npy file");
  const int version = take_number<uint16_t>(file, "version") % 256;
  require(version >= 1 && version <= 3, "its version must be from 1 to 3; got {}", version);
  const uint32_t length = version == 1 ? take_number<uint16_t>(file, "header length")
                                       : take_number<uint32_t>(file, "header length");
  require(length <= 65536, "its header length must be at most 65536; got {}", length);
  const std::string_view header = take_items(file, "header", length, 1);
  const std::string_view descr = npy_field(header, "descr", '\'', "'");
  const auto* const type = std::ranges::find_if(kTokenTypes, [&](const TokenType& t) {
    return descr == text("{}{}{}", t.bytes == 1 ? '|' : '<', t.is_signed ? 'i' : 'u', t.bytes);
  });
  require(type != kTokenTypes.end(), "its descr must be a little-endian integer type; got {}",
          printable(descr.substr(0, 40)));
  const std::vector<int64_t> shape = npy_shape(header);
  require(shape.size() == 1 || npy_field(header, "fortran_order", ':', ",}").ends_with("False"),
          "its fortran_order must be False, so that a document's tokens lie together");
  TokenLayout layout = raw(file, *type);
  layout.documents_ = shape.size() == 1 ? 1 : shape[0];
  int64_t tokens = 0;
  require(!__builtin_mul_overflow(layout.documents_, shape.back(), &tokens) &&
              tokens == layout.tokens(),
          "its shape calls for {} x {} tokens, and it holds {}", layout.documents_, shape.back(),
          layout.tokens());
  // No file could back the documents of the shape (2^60, 0), and they hold nothing.
  layout.documents_ = tokens == 0 ? std::min<int64_t>(layout.documents_, 1) : layout.documents_;
  return layout;
}

TokenLayout TokenLayout::llm_c(std::string_view file) {
  const int64_t count = item<int32_t>(take_items(file, "header", 256, 4), 2);
  // Programs that were forked from llm.c keep its magic number with wider tokens.
  const bool wide = count > 0 && std::ssize(file) == 4 * count;
  require(wide || std::ssize(file) == 2 * count,
          "its header counts {} tokens, and {} bytes follow it", count, file.size());
  return raw(file, token_type(wide ? "uint32" : "uint16"));
}

void TokenLayout::split_after(int64_t separator) {
  constexpr int64_t kChunk = 8192;
  std::vector<int64_t> chunk(kChunk);
  starts_ = {0};
  for (int64_t first = 0; first < tokens(); first += kChunk) {
    const int64_t count = std::min(kChunk, tokens() - first);
    copy(first, count, chunk.data());
    for (int64_t i = 0; i < count; ++i) {
      if (chunk[static_cast<size_t>(i)] == separator || first + i + 1 == tokens()) {
        starts_.push_back(first + i + 1);
      }
    }
  }
  documents_ = std::ssize(starts_) - 1;
}

TokenLayout TokenLayout::megatron(std::string_view index, std::string_view data) {
  using namespace std::string_view_literals;
  require(take_items(index, "magic", 9, 1) == "MMIDIDX\0\0"sv,
          "its magic is not that of a Megatron index");
  const auto version = take_number<uint64_t>(index, "version");
  require(version == 1, "its version must be 1; got {}", version);
  // Megatron's codes 6 and 7 are floating-point types.
  constexpr std::array kCodes{""sv,      "uint8"sv, "int8"sv, "int16"sv, "int32"sv,
                              "int64"sv, ""sv,      ""sv,     "uint16"sv};
  const size_t code = take_number<uint8_t>(index, "dtype code");
  require(code < kCodes.size() && !kCodes[code].empty(),
          "its dtype code must be that of an integer type; got {}", code);
  const auto sequences = take_number<uint64_t>(index, "sequence count");
  const auto edges = take_number<uint64_t>(index, "document count");
  TokenLayout layout;
  layout.type_ = token_type(kCodes[code]);
  layout.data_ = data;
  layout.indexed_ = true;
  layout.lengths_ = take_items(index, "sequence count", sequences, 4);
  layout.pointers_ = take_items(index, "sequence count", sequences, 8);
  layout.document_index_ = take_items(index, "document count", edges, 8);
  // A multimodal index ends with a byte for each sequence.
  require(index.empty() || index.size() == sequences, "{} bytes follow what its counts call for",
          index.size());
  // A writer that never ended a document leaves a lone 0 there.
  if (edges <= 1) {
    layout.document_index_ = {};
  }
  layout.documents_ = static_cast<int64_t>(edges <= 1 ? sequences : edges - 1);
  const auto last = static_cast<int64_t>(sequences) - 1;
  require(layout.first_sequence(0) == 0 && layout.first_sequence(layout.documents_) == last + 1,
          "its document indices must go from 0 to the sequence count, {}", sequences);
  const uint64_t end = last < 0 ? 0
                                : item<uint64_t>(layout.pointers_, last) +
                                      (uint64_t{item<uint32_t>(layout.lengths_, last)} *
                                       static_cast<uint64_t>(layout.type_.bytes));
  require(end == data.size(), "its sequence pointers end at byte {}, and the .bin has {} bytes",
          end, data.size());
  require(layout.sequence_start(0) == 0, "its sequence pointers must start at 0");
  return layout;
}

int64_t TokenLayout::first_sequence(int64_t document) const {
  const int64_t sequence =
      document_index_.empty() ? document : item<int64_t>(document_index_, document);
  require(sequence >= 0 && sequence <= std::ssize(lengths_) / 4,
          "its document index {} names the sequence {}, which it does not have", document,
          sequence);
  return sequence;
}

int64_t TokenLayout::sequence_start(int64_t sequence) const {
  if (sequence == std::ssize(lengths_) / 4) {
    return tokens();
  }
  const auto pointer = item<int64_t>(pointers_, sequence);
  require(pointer >= 0 && pointer <= std::ssize(data_) && pointer % type_.bytes == 0,
          "its sequence pointer {} is {}, which is at no token of the .bin", sequence, pointer);
  return pointer / type_.bytes;
}

int64_t TokenLayout::start(int64_t document) const {
  if (!starts_.empty()) {
    return starts_[static_cast<size_t>(document)];
  }
  if (indexed_) {
    return sequence_start(first_sequence(document));
  }
  return document == 0 ? 0 : document * (tokens() / documents_);
}

int64_t TokenLayout::length(int64_t document) const {
  if (indexed_) {
    const int64_t end = first_sequence(document + 1);
    int64_t sequence = first_sequence(document);
    require(sequence <= end, "its document indices fall after number {}", document);
    for (; sequence < end; ++sequence) {
      const auto length = item<int32_t>(lengths_, sequence);
      require(length >= 0 && sequence_start(sequence) + length == sequence_start(sequence + 1),
              "its sequence length {} is {}, which does not lead to the next pointer", sequence,
              length);
    }
  }
  return start(document + 1) - start(document);
}

}  // namespace samestep
