// Random numbers as a function of a key and their index, so that threads can share the work. The
// function is Threefry-2x32 with 13 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random
// numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include "determinism/kernels/arithmetic/vector.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

inline constexpr std::array kRotations = {13, 15, 26, 6, 17, 29, 16, 24};

/// Numbers 32i + j and 32i + j + 16, for j below 16, come from the two words of counter 16i + j.
[[gnu::flatten]] inline void uniforms(uint64_t key, int64_t first, int64_t count, float* out) {
  const auto low = static_cast<uint32_t>(key);
  const auto high = static_cast<uint32_t>(key >> 32);
  const std::array<uint32_t, 3> keys = {low, high, low ^ high ^ 0x1BD1'1BDAU};
  const auto to_float = [](Words word) {
    return __builtin_convertvector(bits_as<Ints>((word >> 8) | 1U), Floats) * 0x1p-24F;
  };
  // The rounds of one vector depend on each other, so several go through them side by side.
  constexpr int kVectors = 16 / kLanes;
  for (int64_t i = 0; i < count; i += 32) {
    const auto counter = static_cast<uint64_t>(first + i) / 2;
    std::array<Words, kVectors> a;
    std::array<Words, kVectors> b;
    unrolled<kVectors>([&](auto v) {
      a[v] =
          bits_as<Words>(lane_numbers() + (v * kLanes)) + static_cast<uint32_t>(counter) + keys[0];
      b[v] = Words{} + static_cast<uint32_t>(counter >> 32) + keys[1];
    });
    unrolled<13>([&](auto round) {
      constexpr int kBy = kRotations[round % 8];
      constexpr uint32_t kInjection = (round / 4) + 1;
      unrolled<kVectors>([&](auto v) {
        a[v] += b[v];
        b[v] = ((b[v] << kBy) | (b[v] >> (32 - kBy))) ^ a[v];
        if (round % 4 == 3) {
          a[v] += keys[kInjection % 3];
          b[v] += keys[(kInjection + 1) % 3] + kInjection;
        }
      });
    });
    unrolled<kVectors>([&](auto v) {
      store(out + i + (v * kLanes), to_float(a[v]));
      store(out + i + 16 + (v * kLanes), to_float(b[v]));
    });
  }
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
