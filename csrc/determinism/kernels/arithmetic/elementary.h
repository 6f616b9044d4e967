// The elementary functions. This code is their definition, so no operation may be changed or moved.
//
// The four that training spends its time in are computed in float32. The others are computed in
// float64 from a few series, which leaves so many spare digits that textbook formulas will do.
#pragma once

#include <numbers>

#include "determinism/kernels/arithmetic/polynomials.h"
#include "determinism/kernels/arithmetic/vector.h"

// NOLINTBEGIN(readability-avoid-nested-conditional-operator): vectors have no `if`.
namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// c[0] + c[1] * x + c[2] * x^2 and so on, by Horner's rule with fused multiply-adds.
template <typename Vector, typename Real, size_t kCount>
Vector polynomial(Vector x, const std::array<Real, kCount>& c) {
  Vector sum = all(c[kCount - 1]);
  unrolled<kCount - 1>([&](auto i) { sum = fused(sum, x, all(c[kCount - 2 - i])); });
  return sum;
}

inline constexpr double kPi = std::numbers::pi;
inline constexpr double kLn2 = std::numbers::ln2;

inline Floats exp(Floats x) {
  // Where the result is 0 it is not computed, since underflow is very slow on some CPUs.
  const Ints vanishes = x < -104.0F;
  x = vanishes ? Floats{} : at_most(x, all(89.0F));
  // x = n * ln 2 + r. Adding this constant rounds n to an integer, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Floats shifted = fused(x, all(std::numbers::log2e_v<float>), all(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r = fused(n, all(0x1.05c610p-29F), fused(n, all(-std::numbers::ln2_v<float>), x));
  // 2^n is applied in two halves, because it may itself be out of range.
  const Ints whole = bits_as<Ints>(bits_as<Words>(shifted) - 0x4B40'0000U);
  const auto two_to = [](Ints power) { return bits_as<Floats>(bits_as<Words>(power + 127) << 23); };
  const Floats result = polynomial(r, kExp) * two_to(whole >> 1) * two_to(whole - (whole >> 1));
  return vanishes ? Floats{} : result;
}

/// `regular`, unless x is an argument for which a logarithm is not a finite number.
template <typename Vector>
Vector with_log_limits(Vector x, Vector regular) {
  const Vector infinity = kInfinity - Vector{};
  return x > 0 ? (x < infinity ? regular : x) : (x == 0 ? -infinity : kNaN - Vector{});
}

inline Floats log(Floats x) {
  // x = 2^n * (1 + f), with 1 + f between the square roots of a half and of two.
  const Ints denormal = x < 0x1p-126F;
  const auto bits = bits_as<Words>(denormal ? x * 0x1p23F : x);
  const Ints n = bits_as<Ints>(bits - 0x3F35'04F3U) >> 23;
  const Floats f = bits_as<Floats>(bits - (bits_as<Words>(n) << 23)) - 1.0F;
  const Floats power = __builtin_convertvector(n - (denormal & 23), Floats);
  const Floats rest = fused(f * f, polynomial(f, kLog), f);
  return with_log_limits(x, fused(power, all(std::numbers::ln2_v<float>), rest));
}

inline Floats tanh(Floats x) {
  const Floats a = at_most(abs(x), all(10.0F));
  const Floats square = a * a;
  const Floats near = fused(a * square, polynomial(square, kTanh), a);
  const Floats far = 1.0F - (2.0F / (exp(a + a) + 1.0F));
  return times_sign(a < 0.625F ? near : far, x);
}

inline Floats erf(Floats x) {
  const Floats a = at_most(abs(x), all(4.0F));
  const Floats near = fused(a, polynomial(a * a, kErfNear), a);
  const Floats far = 1.0F - exp(polynomial(a - 1.0F, kErfFar));
  return times_sign(a < 1.0F ? near : far, x);
}

inline Floats sigmoid(Floats x) {
  return 1.0F / (1.0F + exp(-x));
}

// The functions below take numbers of float32's range, and are right to about ten digits.

/// Adding this rounds a number below 2^51 to an integer, and leaves that in the low bits.
inline constexpr double kRounder = 0x1.8p52;

/// The nearest integer.
inline Doubles rounded(Doubles x) {
  const Doubles a = abs(x);
  return times_sign(a < 0x1p52 ? (a + 0x1p52) - 0x1p52 : a, x);
}

/// Splits e^x into 2^n * (1 + q), and returns `combine(2^n, q)`.
template <typename Combine>
Doubles split_exp(Doubles x, const Combine& combine) {
  x = at_least(at_most(x, all(200.0)), all(-200.0));
  const Doubles shifted = fused(x, all(std::numbers::log2e), all(kRounder));
  const Doubles r = fused(shifted - kRounder, all(-kLn2), x);
  return combine(bits_as<Doubles>((bits_as<Longs>(shifted) + 1023) << 52),
                 r * polynomial(r, kExpSeries));
}

inline Doubles exp(Doubles x) {
  return split_exp(x, [](Doubles power, Doubles q) { return fused(power, q, power); });
}

inline Doubles expm1(Doubles x) {
  const auto combine = [](Doubles power, Doubles q) { return fused(power, q, power - 1.0); };
  return x == 0 ? x : split_exp(x, combine);
}

inline Doubles log(Doubles x) {
  // x = 2^n * m, and log(m) = 2 * atanh(s). The constant takes the square root of a half to 1.
  const auto bits = bits_as<Longs>(x);
  const Longs exponent = (bits + 0x0009'5F61'9980'C433U) >> 52;
  const auto m = bits_as<Doubles>(bits - ((exponent - 1023) << 52));
  const Doubles n = bits_as<Doubles>(exponent + bits_as<Longs>(all(kRounder))) - (kRounder + 1023);
  const Doubles s = (m - 1.0) / (m + 1.0);
  return with_log_limits(x, fused(n, all(kLn2), s * polynomial(s * s, kLogSeries)));
}

inline Doubles log1p(Doubles x) {
  // Adding 1 would lose too much of a small x, for which two terms of the series suffice.
  return abs(x) < 0x1p-20 ? fused(x * -0.5, x, x) : log(1.0 + x);
}

inline Doubles pow(Doubles x, Doubles y) {
  const Doubles size = exp(y * log(abs(x)));
  const auto whole = rounded(y) == y;
  const auto odd = whole & (rounded(y * 0.5) != y * 0.5);
  const auto is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == kInfinity));
  const auto undefined = (x < 0) & (x > -kInfinity) & ~whole;
  const Doubles regular = odd ? times_sign(size, x) : size;
  return is_one ? all(1.0) : (undefined ? all(double{kNaN}) : regular);
}

/// The sine of `turns` whole turns, which are from -1/4 to 1/4.
inline Doubles sin_of_quarter(Doubles turns) {
  const Doubles angle = turns * (2 * kPi);
  return angle * polynomial(angle * angle, kSinSeries);
}

/// The sine and cosine of `turns` whole turns, which are from -1/2 to 1/2.
inline Doubles sin_of_turns(Doubles turns) {
  const Doubles a = abs(turns);
  return times_sign(sin_of_quarter(a > 0.25 ? 0.5 - a : a), turns);
}
inline Doubles cos_of_turns(Doubles turns) {
  return sin_of_quarter(0.25 - abs(turns));
}

/// x / (2 pi), less the nearest integer, for an x that is a float32.
inline Doubles turns_of(Doubles x) {
  // Each piece of 1 / (2 pi) has so few digits that its product with x is exact. So whole turns can
  // be taken off each product, and all digits are left for the fraction.
  const auto fraction = [](Doubles turns) { return turns - rounded(turns); };
  const Doubles a = abs(x);
  const Doubles first = a * kTurnPieces[0];
  Doubles turns = fused(a, all(kTurnPieces[1]), first - ((first + kRounder) - kRounder));
  turns = fused(a, all(kTurnPieces[2]), turns);
  if (const auto huge = a > 0x1p20; any(huge)) [[unlikely]] {
    Doubles sum = {};
    for (const double piece : kTurnPieces) {
      sum = fraction(sum + fraction(a * piece));
    }
    turns = huge ? sum : turns;
  }
  return times_sign(turns, x);
}

inline Doubles atan(Doubles x) {
  // Taking 0, 1 or 2 eighths of a turn off the angle leaves a tangent z below 0.42.
  const Doubles a = abs(x);
  const auto steep = a > std::numbers::sqrt2 + 1;
  const auto middle = a > std::numbers::sqrt2 - 1;
  const Doubles z =
      (steep ? all(-1.0) : (middle ? a - 1.0 : a)) / (steep ? a : (middle ? a + 1.0 : all(1.0)));
  const Doubles taken = steep ? all(kPi / 2) : (middle ? all(kPi / 4) : Doubles{});
  return times_sign(fused(z, polynomial(z * z, kAtanSeries), taken), x);
}

inline Doubles atan2(Doubles y, Doubles x) {
  // The quotient of two zeros, or of two infinities, would be NaN.
  const Doubles slope = abs(y) == abs(x) ? (y == 0 ? Doubles{} : all(1.0)) : abs(y / x);
  const Doubles angle = atan(slope);
  return times_sign(times_sign(all(1.0), x) < 0 ? kPi - angle : angle, y);
}

inline Doubles erfc(Doubles x) {
  const Doubles a = at_most(abs(x), all(10.5));
  const Doubles t = 2.0 / (2.0 + a);
  const Doubles tail = exp(-a * a) * t * polynomial(t - 0.5, kErfc);
  return x < 0 ? 2.0 - tail : tail;
}

inline Doubles erfinv(Doubles x) {
  const Doubles depth = sqrt(-log((1.0 - x) * (1.0 + x)));
  const Doubles ratio =
      depth < 2 ? polynomial(depth - 1.0, kErfinvNear) : polynomial(depth - 3.0, kErfinvFar);
  return x * (abs(x) == 1 ? all(kWideInfinity) : ratio);
}

/// The exact remainder of x / y, with the sign of x, for two float32 numbers.
inline Doubles fmod(Doubles x, Doubles y) {
  // A round is exact if its quotient is below 2^28. So it takes several to get down to y itself.
  Doubles rest = abs(x);
  for (int power = any(rest > abs(y) * 0x1p27) ? 270 : 0; power >= 0; power -= 27) {
    const Doubles divisor = abs(y) * bits_as<double>(static_cast<uint64_t>(1023 + power) << 52);
    const Doubles near = fused(-rounded(rest / divisor), divisor, rest);
    rest = rest < divisor ? rest : (near < 0 ? near + divisor : near);
  }
  return times_sign(rest, x);
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
// NOLINTEND(readability-avoid-nested-conditional-operator)
