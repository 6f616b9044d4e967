// Turns a value into the bytes that one rank sends to the others, and back.
#pragma once

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "base/error.h"

namespace samestep {

/// Encodes and decodes these values, nested to any depth:
///
/// - a trivially copyable number or struct, which travels as it lies in memory, so that a double
///   keeps every bit;
/// - a string, vector, map, pair or tuple;
/// - a struct that lists its members, as in `auto fields() { return std::tie(slot, name); }`.
///
/// Messages are never stored, so they have no version.
class Message {
 public:
  template <typename Value>
  static std::string encode(Value value) {
    Message message;
    message.carry(value);
    return std::move(message.bytes_);
  }

  /// Throws std::runtime_error if the bytes end before the value does.
  template <typename Value>
  static Value decode(const std::string& bytes) {
    Message message;
    message.unread_ = bytes;
    Value value{};
    message.carry(value);
    return value;
  }

 private:
  /// Appends the value to the message or, if that is being read, fills the value from it.
  template <typename Value>
  void carry(Value& value) {
    if constexpr (std::is_trivially_copyable_v<Value>) {
      carry_bytes(&value, sizeof value);
    } else if constexpr (requires { value.fields(); }) {
      std::apply([this](auto&... fields) { (this->carry(fields), ...); }, value.fields());
    } else if constexpr (requires { typename std::tuple_size<Value>::type; }) {
      std::apply([this](auto&... items) { (this->carry(items), ...); }, value);
    } else if constexpr (requires { typename Value::mapped_type; }) {
      using Entry = std::pair<typename Value::key_type, typename Value::mapped_type>;
      std::vector<Entry> entries(value.begin(), value.end());
      carry(entries);
      value.insert(entries.begin(), entries.end());
    } else {
      size_t count = value.size();
      carry(count);
      // Each item takes at least a byte. Refuse a wrong count before allocating memory for it.
      require_unread(count);
      value.resize(count);
      if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
        carry_bytes(value.data(), count * sizeof value[0]);
      } else {
        std::ranges::for_each(value, [this](auto& item) { this->carry(item); });
      }
    }
  }

  void carry_bytes(void* data, size_t size) {
    require_unread(size);
    if (unread_) {
      unread_->remove_prefix(unread_->copy(static_cast<char*>(data), size));
    } else {
      bytes_.append(static_cast<char*>(data), size);
    }
  }

  /// While a message is being read, throws unless `size` bytes are left. Otherwise it does nothing.
  void require_unread(size_t size) const {
    require<std::runtime_error>(!unread_ || size <= unread_->size(),
                                "samestep: a rank sent a message that this one cannot read. Run "
                                "one samestep version, and make the same calls, on every rank.");
  }

  std::string bytes_;
  /// What is left of a message that is being read.
  std::optional<std::string_view> unread_;
};

}  // namespace samestep
