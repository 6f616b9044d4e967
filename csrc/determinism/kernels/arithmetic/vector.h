// Vectors of SAMESTEP_LANES floats, and the few operations on them that C++'s operators do not
// give. This is the only file that names instructions. Each lane of a result depends on that lane
// alone.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __FMA__
#include <immintrin.h>
#elif defined(SAMESTEP_NEON)
#include <arm_neon.h>
#endif

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

inline constexpr int kLanes = SAMESTEP_LANES;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr double kWideInfinity = std::numeric_limits<double>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
/// Floats anywhere in an array of floats.
using LooseFloats [[gnu::vector_size(4 * kLanes), gnu::aligned(4), gnu::may_alias]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Shorts [[gnu::vector_size(2 * kLanes)]] = uint16_t;
/// These have half as many lanes, so that they fill one register too.
using Doubles [[gnu::vector_size(4 * kLanes)]] = double;
/// These have as many lanes as Floats, and take two registers.
using Widened [[gnu::vector_size(8 * kLanes)]] = double;
using Longs [[gnu::vector_size(4 * kLanes)]] = uint64_t;

inline int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}
inline int64_t most(int64_t a, int64_t b) {
  return a > b ? a : b;
}
/// How many groups of `size` it takes to hold `count` things.
constexpr int64_t groups_of(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

/// Calls `body(i)` for each i below kCount, as a constant, so that arrays can live in registers.
template <int kCount, typename Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

template <typename To, typename From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

/// A vector with this number in each lane. Subtracting 0 keeps the sign of a zero.
inline Floats all(float x) {
  return x - Floats{};
}
inline Doubles all(double x) {
  return x - Doubles{};
}

inline Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    numbers[lane] = lane;
  }
  return numbers;
}

/// All ones in the first `count` lanes.
inline Ints first_lanes(int64_t count) {
  return lane_numbers() < static_cast<int32_t>(count);
}

inline Floats load(const float* from) {
  return *reinterpret_cast<const LooseFloats*>(from);
}
inline void store(float* to, Floats x) {
  *reinterpret_cast<LooseFloats*>(to) = x;
}

/// Asks for a cache line that will be needed soon, but not at once. Any address will do.
inline void fetch_soon(const float* address) {
  __builtin_prefetch(address, 0, 2);
}

// fused(a, b, c) is a * b + c, rounded once. load_first() and store_first() touch only `count`
// floats, and the other lanes read as 0.
#ifdef __AVX512F__

inline Floats fused(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
inline Doubles fused(Doubles a, Doubles b, Doubles c) {
  return _mm512_fmadd_pd(a, b, c);
}
inline Floats sqrt(Floats x) {
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
}
inline Doubles sqrt(Doubles x) {
  return _mm512_maskz_sqrt_pd(0xFF, x);
}
inline Floats load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
}
inline void store_first(float* to, Floats x, int64_t count) {
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), x);
}

#elif defined(__AVX2__)

inline Floats fused(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
inline Doubles fused(Doubles a, Doubles b, Doubles c) {
  return _mm256_fmadd_pd(a, b, c);
}
inline Floats sqrt(Floats x) {
  return _mm256_sqrt_ps(x);
}
inline Doubles sqrt(Doubles x) {
  return _mm256_sqrt_pd(x);
}
inline Floats load_first(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, bits_as<__m256i>(first_lanes(count)));
}
inline void store_first(float* to, Floats x, int64_t count) {
  _mm256_maskstore_ps(to, bits_as<__m256i>(first_lanes(count)), x);
}

#else
#ifdef SAMESTEP_NEON

inline Floats fused(Floats a, Floats b, Floats c) {
  return vfmaq_f32(c, a, b);
}
inline Doubles fused(Doubles a, Doubles b, Doubles c) {
  return vfmaq_f64(c, a, b);
}
inline Floats sqrt(Floats x) {
  return vsqrtq_f32(x);
}
inline Doubles sqrt(Doubles x) {
  return vsqrtq_f64(x);
}

#elif defined(__FMA__)

inline Floats fused(Floats a, Floats b, Floats c) {
  return _mm_fmadd_ps(a, b, c);
}
inline Doubles fused(Doubles a, Doubles b, Doubles c) {
  return _mm_fmadd_pd(a, b, c);
}
inline Floats sqrt(Floats x) {
  return _mm_sqrt_ps(x);
}
inline Doubles sqrt(Doubles x) {
  return _mm_sqrt_pd(x);
}

#else

// Where the CPU may lack the instruction, these call C's fma(), which must also round only once.
// They are not inlined, since the calls would make the code very large.
[[gnu::noinline]] inline Floats fused(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) {
    c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  }
  return c;
}
[[gnu::noinline]] inline Doubles fused(Doubles a, Doubles b, Doubles c) {
  for (int lane = 0; lane < kLanes / 2; ++lane) {
    c[lane] = __builtin_fma(a[lane], b[lane], c[lane]);
  }
  return c;
}
inline Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
}
inline Doubles sqrt(Doubles x) {
  for (int lane = 0; lane < kLanes / 2; ++lane) {
    x[lane] = __builtin_sqrt(x[lane]);
  }
  return x;
}

#endif

inline Floats load_first(const float* from, int64_t count) {
  Floats x = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = lane < count ? from[lane] : 0;
  }
  return x;
}
inline void store_first(float* to, Floats x, int64_t count) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) {
      to[lane] = x[lane];
    }
  }
}

#endif

/// Whether a comparison of vectors holds in any lane.
template <typename Mask>
bool any(Mask mask) {
  const auto words = bits_as<Longs>(mask);
  uint64_t found = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) {
    found |= words[lane];
  }
  return found != 0;
}

inline Floats abs(Floats x) {
  return bits_as<Floats>(bits_as<Words>(x) & 0x7FFF'FFFFU);
}
inline Doubles abs(Doubles x) {
  return bits_as<Doubles>(bits_as<Longs>(x) & (~uint64_t{0} >> 1));
}

/// `x`, negated in the lanes where `sign` has its sign bit set.
template <typename Vector>
Vector times_sign(Vector x, Vector sign) {
  return bits_as<Vector>(bits_as<Words>(x) ^ bits_as<Words>(sign) ^ bits_as<Words>(abs(sign)));
}

template <typename Vector>
auto is_nan(Vector x) {
  return x != x;  // NOLINT(misc-redundant-expression): only NaN differs from itself.
}

/// These leave a NaN in `x` as it is.
template <typename Vector>
Vector at_least(Vector x, Vector low) {
  return x < low ? low : x;
}
template <typename Vector>
Vector at_most(Vector x, Vector high) {
  return x > high ? high : x;
}

/// Exchanges each lane with the one whose number differs by the bit kDistance.
template <int kDistance>
Floats exchanged(Floats x) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(x, x, (I ^ kDistance)...);
  }(std::make_integer_sequence<int, kLanes>());
}

/// Joins lane i with lane i + kLanes / 2, and so on with half the distance, down to one number.
template <int kDistance = kLanes / 2, typename Join>
float fold_lanes(Floats x, const Join& join) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return fold_lanes<kDistance / 2>(join(x, exchanged<kDistance>(x)), join);
  }
}

using Square = std::array<Floats, kLanes>;

/// Transposes in rounds. Each exchanges the two off-diagonal quarters of all squares of one size.
template <int kHalf = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Square& rows) {
  if constexpr (kHalf > 0) {
    unrolled<kLanes>([&](auto row) {
      if constexpr ((row & kHalf) == 0) {
        [&]<int... I>(std::integer_sequence<int, I...>, Floats upper, Floats lower) {
          rows[row] =
              __builtin_shufflevector(upper, lower, ((I & kHalf) == 0 ? I : kLanes + I - kHalf)...);
          rows[row + kHalf] =
              __builtin_shufflevector(upper, lower, ((I & kHalf) == 0 ? I + kHalf : kLanes + I)...);
        }(std::make_integer_sequence<int, kLanes>(), rows[row], rows[row + kHalf]);
      }
    });
    transpose<kHalf / 2>(rows);
  }
}

/// Computes `function` of these vectors in float64, and rounds the result to float32.
template <typename Function, typename... Vectors>
Floats in_double(const Function& function, Vectors... x) {
  using Halves = std::array<Doubles, 2>;
  return [&](auto... halves) {
    const Halves results = {function(halves[0]...), function(halves[1]...)};
    return __builtin_convertvector(__builtin_bit_cast(Widened, results), Floats);
  }(__builtin_bit_cast(Halves, __builtin_convertvector(x, Widened))...);
}

/// A place in arrays at which a whole vector fits.
struct Whole {
  int64_t index;
  Floats of(const float* array) const { return load(array + index); }
  void put(float* array, Floats x) const { store(array + index, x); }
  /// `x`, with `filler` in the lanes that lie beyond the arrays' end.
  static Floats filled(Floats x, float /*filler*/) { return x; }
};

/// The place at the end of arrays, where only `count` lanes are left.
struct Tail {
  int64_t index;
  int64_t count;
  Floats of(const float* array) const { return load_first(array + index, count); }
  void put(float* array, Floats x) const { store_first(array + index, x, count); }
  Floats filled(Floats x, float filler) const { return first_lanes(count) ? x : all(filler); }
};

/// Goes through `count` elements, and calls `body` with a Whole or a Tail for each vector of them.
template <typename Body>
[[gnu::always_inline]] inline void for_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    body(Whole{i});
  }
  if (i < count) {
    body(Tail{.index = i, .count = count - i});
  }
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
