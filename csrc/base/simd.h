// Compiles one loop for several instruction sets, and chooses among them on the machine that it
// runs on. The loop must give the same bits with each, or results would depend on the CPU.
#pragma once

#include <cstdint>

namespace samestep {

/// The instruction sets, from the narrowest to the widest.
enum class Simd : uint8_t { Portable, Avx2, Avx512 };

#ifdef __x86_64__

/// The widest instruction set that this CPU supports.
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

/// Returns loop(), as compiled for `simd`, which the CPU must support.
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
