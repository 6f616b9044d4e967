// Chooses among builds of one loop for several instruction sets. All must give the same bits.
#pragma once

#include <cstdint>

namespace samestep {

enum class Simd : uint8_t { Portable, Avx2, Avx512 };

#ifdef __x86_64__

/// The widest set that this CPU runs.
inline Simd best_simd() {
  static const Simd best = [] {
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw")) {
      return Simd::Avx512;
    }
    return __builtin_cpu_supports("avx2") ? Simd::Avx2 : Simd::Portable;
  }();
  return best;
}

// `flatten` inlines the loop into a function that may use the wider instructions.
template <typename Loop>
__attribute__((target("avx2"), flatten)) auto with_avx2(const Loop& loop) {
  return loop();
}

template <typename Loop>
__attribute__((target("avx512f,avx512dq,avx512vl,avx512bw"), flatten)) auto with_avx512(
    const Loop& loop) {
  return loop();
}

template <typename Loop>
auto with_simd(Simd simd, const Loop& loop) {
  if (simd == Simd::Avx512) {
    return with_avx512(loop);
  }
  return simd == Simd::Avx2 ? with_avx2(loop) : loop();
}

#else

inline Simd best_simd() {
  return Simd::Portable;
}

template <typename Loop>
auto with_simd(Simd /*simd*/, const Loop& loop) {
  return loop();
}

#endif

}  // namespace samestep
