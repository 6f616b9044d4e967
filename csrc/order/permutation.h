// A keyed bijection on [0, size), in constant memory.
#pragma once

#include <cstdint>

#include "base/simd.h"

namespace samestep {

class Permutation {
 public:
  /// The rounds for a size. docs/orders.md tells how they were chosen.
  static int rounds_for(int64_t size);

  /// `size` is from 1 to 2^62.
  Permutation(int64_t size, uint64_t key) : Permutation(size, key, rounds_for(size)) {}
  /// With an even number of rounds of the caller's choice, for judging that choice.
  Permutation(int64_t size, uint64_t key, int rounds);

  int64_t operator()(int64_t position) const;

  /// The values at `count` positions from `start`.
  void fill(int64_t start, int64_t count, int64_t* out, Simd simd = best_simd()) const;

 private:
  template <int Lanes>
  void encrypt(uint32_t* low, uint32_t* high) const;
  uint64_t encrypt(uint64_t value) const;

  uint64_t size_;
  uint64_t key_;
  int rounds_;
  int low_bits_;
  uint32_t high_range_;
};

}  // namespace samestep
