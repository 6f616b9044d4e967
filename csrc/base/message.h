// The bytes that one rank sends to the others: a sequence of arrays, each behind its length.
#pragma once

#include <string>

#include "base/error.h"

namespace samestep {

/// The sender calls put() for each array, and the receiver calls take() in the same sequence. An
/// array is a string or a vector of plain values. Values travel as they lie in memory, so a double
/// keeps every bit. Messages are never stored, so they have no version.
struct Message {
  std::string bytes;
  /// How many of the bytes take() has read.
  size_t taken = 0;

  /// Appends an array, and returns this message so that calls can be chained.
  template <typename Array>
  Message& put(const Array& items) {
    const size_t size = items.size() * sizeof(items[0]);
    bytes.append(reinterpret_cast<const char*>(&size), sizeof size);
    bytes.append(reinterpret_cast<const char*>(items.data()), size);
    return *this;
  }

  /// Reads the next array, which is empty if the message has ended. Throws std::runtime_error if
  /// the array's length goes past the end of the message.
  template <typename Array = std::string>
  Array take() {
    size_t size = 0;
    taken += bytes.copy(reinterpret_cast<char*>(&size), sizeof size, taken);
    require<std::runtime_error>(size <= bytes.size() - taken,
                                "samestep: a rank sent a message that this one cannot read. Run "
                                "one samestep version, and make the same calls, on every rank.");
    Array items;
    items.resize(size / sizeof(items[0]));
    taken +=
        bytes.copy(reinterpret_cast<char*>(items.data()), items.size() * sizeof(items[0]), taken);
    return items;
  }
};

}  // namespace samestep
