// The parts that all instruction sets share. They are compiled once, without special instructions.
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "determinism/kernels/arithmetic/arithmetic.h"
#include "determinism/kernels/arithmetic/host.h"

namespace samestep::arithmetic {

Axis Axis::then(int64_t size, int64_t stride) const {
  Axis longer = *this;
  // Dimensions that continue each other become one, so that long runs of memory show as such.
  if (dimensions > 0 && strides[dimensions - 1] == size * stride) {
    longer.sizes[dimensions - 1] *= size;
    longer.strides[dimensions - 1] = stride;
  } else if (size != 1) {
    longer.sizes.at(dimensions) = size;
    longer.strides[longer.dimensions++] = stride;
  }
  return longer;
}

int64_t Axis::size() const {
  int64_t product = 1;
  for (int d = 0; d < dimensions; ++d) {
    product *= sizes[d];
  }
  return product;
}

int64_t Axis::offset(int64_t index) const {
  int64_t sum = 0;
  for (int d = dimensions - 1; d > 0; --d) {
    sum += index % sizes[d] * strides[d];
    index /= sizes[d];
  }
  return sum + (index * strides[0]);
}

void Axis::offsets(int64_t first, int64_t count, int64_t* out) const {
  if (dimensions <= 1) {
    for (int64_t i = 0, stride = strides[0]; i < count; ++i) {
      out[i] = (first + i) * stride;
    }
    return;
  }
  // The indices count up like an odometer, since dividing for each would take too long.
  std::array<int64_t, kMostDimensions> index = {};
  int64_t at = offset(first);
  for (int d = dimensions - 1; d >= 0; --d) {
    index[d] = first % sizes[d];
    first /= sizes[d];
  }
  for (int64_t i = 0; i < count; ++i) {
    out[i] = at;
    int d = dimensions - 1;
    for (; d > 0 && index[d] + 1 == sizes[d]; --d) {
      at -= index[d] * strides[d];
      index[d] = 0;
    }
    ++index[d];
    at += strides[d];
  }
}

Axis axis(int64_t size, int64_t stride) {
  return Axis().then(size, stride);
}

float* scratch(Scratch use, int64_t count) {
  struct alignas(64) CacheLine {
    std::array<float, 16> floats;
  };
  static thread_local std::array<std::vector<CacheLine>, static_cast<size_t>(Scratch::Count)> all;
  std::vector<CacheLine>& memory = all[static_cast<size_t>(use)];
  memory.resize(std::max(memory.size(), static_cast<size_t>(count / 16) + 1));
  return reinterpret_cast<float*>(memory.data());
}

int64_t block_floats() {
  // The system says 0 where it does not know.
  static const int64_t floats =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 8, 49152, 262144);
  return floats;
}

int threads_for(int64_t work) {
  // This is about five microseconds, which is a few times what waking a thread takes.
  constexpr int64_t kLeastWork = 1 << 18;
  return work < 2 * kLeastWork
             ? 1
             : static_cast<int>(std::min<int64_t>(work / kLeastWork, available_threads()));
}

}  // namespace samestep::arithmetic
