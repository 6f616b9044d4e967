#include "base/error.h"

#include <bit>

namespace samestep {
namespace {

/// A limit as a message shows it. A large power of two is easier to read as "2^62".
std::string bound(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  if (value >= (int64_t{1} << 20) && std::has_single_bit(bits)) {
    return text("2^{}", std::countr_zero(bits));
  }
  return std::to_string(value);
}

}  // namespace

std::string vtext(fmt::string_view format, fmt::format_args args) {
  return fmt::vformat(format, args);
}

int64_t in_range(std::string_view who, std::string_view name, int64_t value, int64_t low,
                 int64_t high) {
  if (value < low || value > high) {
    fail("{}: {} must be from {} to {}; got {}. Pass a value in that range.", who, name, bound(low),
         bound(high), value);
  }
  return value;
}

std::string printable(std::string_view raw) {
  std::string out;
  for (size_t i = 0; i < raw.size();) {
    const auto lead = static_cast<unsigned char>(raw[i]);
    // In UTF-8, the leading 1 bits of a character's first byte tell its length in bytes.
    const auto length = static_cast<size_t>(std::countl_one(lead));
    bool whole = length >= 2 && length <= 4 && lead >= 0xC2 && lead <= 0xF4;
    for (size_t j = 1; whole && j < length; ++j) {
      whole = i + j < raw.size() && (static_cast<unsigned char>(raw[i + j]) & 0xC0) == 0x80;
    }
    if (whole) {
      // The second byte rules out C1 controls, overlong forms, surrogates and too large values.
      const auto second = static_cast<unsigned char>(raw[i + 1]);
      whole = (lead != 0xC2 || second >= 0xA0) && (lead != 0xE0 || second >= 0xA0) &&
              (lead != 0xED || second < 0xA0) && (lead != 0xF0 || second >= 0x90) &&
              (lead != 0xF4 || second < 0x90);
    }
    if (whole) {
      out += raw.substr(i, length);
      i += length;
    } else {
      out += lead >= 0x20 && lead < 0x7F ? std::string(1, raw[i]) : text("\\x{:02x}", lead);
      ++i;
    }
  }
  return out;
}

}  // namespace samestep
