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

  template <typename Array>
  Message& put(const Array& items) {
    const size_t size = items.size() * sizeof(items[0]);
    bytes.append(reinterpret_cast<const char*>(&size), sizeof size);
    bytes.append(reinterpret_cast<const char*>(items.data()), size);
    return *this;
  }

  /// Throws std::runtime_error if the message holds no further array.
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
