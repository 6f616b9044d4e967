// The definitions of all elementwise kernels. One that has the name of an ATen op takes that op's
// arguments, in their sequence.
#pragma once

#include "determinism/kernels/arithmetic/elementary.h"
#include "determinism/kernels/arithmetic/elementwise.h"

// NOLINTBEGIN(readability-avoid-nested-conditional-operator): vectors have no `if`.
namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

using F = Floats;
using D = Doubles;

/// A formula that is computed in float64, and then rounded.
template <typename Function>
constexpr Formula wide_formula(const char* name, Function /*function*/) {
  if constexpr (std::is_invocable_v<Function, D>) {
    return formula(name, [](F x) { return in_double(Function(), x); });
  } else {
    return formula(name, [](F x, F y) { return in_double(Function(), x, y); });
  }
}

inline F log1p(F x) {
  return in_double([](D wide) { return log1p(wide); }, x);
}

/// The larger or the smaller number, or NaN if one is. Of two zeros, it is the first.
inline F maximum(F x, F y) {
  return is_nan(y) ? y : at_least(x, y);
}
inline F minimum(F x, F y) {
  return is_nan(y) ? y : at_most(x, y);
}

inline F clamp(F x, F low, F high) {
  return minimum(maximum(x, low), high);
}

/// It starts from the nearer end, so that the weights 0 and 1 give the ends themselves.
inline F lerp(F from, F to, F weight) {
  const Ints near = abs(weight) < 0.5F;
  return fused(near ? weight : weight - 1.0F, to - from, near ? from : to);
}

/// log(1 + e^x), without overflow.
inline F softplus(F x) {
  return at_least(x, F{}) + log1p(exp(-abs(x)));
}

/// tanh(softplus(x)), which is a rational function of e^x.
inline F mish_factor(F x) {
  const F e = exp(at_most(x, all(20.0F)));
  const F n = e * (e + 2.0F);
  return n / (n + 2.0F);
}

inline F normal_cdf(F x) {
  return fused(erf(x * (std::numbers::sqrt2_v<float> / 2)), all(0.5F), all(0.5F));
}

/// GELU's approximation of normal_cdf() is (1 + tanh(u)) / 2, which is sigmoid(2u). Here,
/// 2u = x * (kGeluLinear + kGeluCubic * x^2).
inline constexpr float kGeluLinear = 1.5957691216057308F;
inline constexpr float kGeluCubic = 0.07135481627260025F;
inline F nearly_normal_cdf(F x) {
  return sigmoid(x * fused(x * x, all(kGeluCubic), all(kGeluLinear)));
}

inline F hard_sigmoid_times_six(F x) {
  return clamp(x + 3.0F, F{}, all(6.0F));
}

inline D log_add_exp(D x, D y) {
  const D gap = x == y ? D{} : -abs(x - y);
  return at_least(x, y) + log1p(exp(gap));
}

/// The remainder with the sign of the divisor.
inline D floor_remainder(D x, D y) {
  const D rest = fmod(x, y);
  return ((rest != 0) & ((rest < 0) != (y < 0))) ? rest + y : rest;
}

inline D floor_quotient(D x, D y) {
  const D rest = fmod(x, y);
  const D whole = rounded((x - rest) / y);
  const D floor = ((rest != 0) & ((rest < 0) != (y < 0))) ? whole - 1.0 : whole;
  return y == 0 ? x / y : (floor == 0 ? times_sign(D{}, x / y) : floor);
}

inline constexpr std::array kElementaryFunctions = {
    formula("exp", [](F x) { return exp(x); }),
    formula("log", [](F x) { return log(x); }),
    formula("tanh", [](F x) { return tanh(x); }),
    formula("erf", [](F x) { return erf(x); }),
    formula("sqrt", [](F x) { return sqrt(x); }),
    formula("rsqrt", [](F x) { return 1.0F / sqrt(x); }),
    wide_formula("exp2", [](D x) { return exp(x * kLn2); }),
    wide_formula("expm1", [](D x) { return expm1(x); }),
    wide_formula("log2", [](D x) { return log(x) * std::numbers::log2e; }),
    wide_formula("log10", [](D x) { return log(x) * std::numbers::log10e; }),
    wide_formula("log1p", [](D x) { return log1p(x); }),
    wide_formula("sin", [](D x) { return sin_of_turns(turns_of(x)); }),
    wide_formula("cos", [](D x) { return cos_of_turns(turns_of(x)); }),
    wide_formula("tan",
                 [](D x) {
                   const D turns = turns_of(x);
                   return sin_of_turns(turns) / cos_of_turns(turns);
                 }),
    wide_formula("asin", [](D x) { return atan(x / sqrt((1.0 - x) * (1.0 + x))); }),
    wide_formula("acos", [](D x) { return 2.0 * atan(sqrt((1.0 - x) / (1.0 + x))); }),
    wide_formula("atan", [](D x) { return atan(x); }),
    wide_formula("atan2", [](D y, D x) { return atan2(y, x); }),
    wide_formula("sinh",
                 [](D x) {
                   const D e = expm1(abs(x));
                   return times_sign(0.5 * (e + (e / (e + 1.0))), x);
                 }),
    wide_formula("cosh",
                 [](D x) {
                   const D e = exp(abs(x));
                   return 0.5 * (e + (1.0 / e));
                 }),
    wide_formula("asinh",
                 [](D x) {
                   const D a = abs(x);
                   return a < 0x1p-16 ? x : times_sign(log(a + sqrt(fused(a, a, all(1.0)))), x);
                 }),
    wide_formula("acosh", [](D x) { return log(x + (sqrt(x - 1.0) * sqrt(x + 1.0))); }),
    wide_formula("atanh",
                 [](D x) { return abs(x) < 0x1p-16 ? x : 0.5 * log((1.0 + x) / (1.0 - x)); }),
    wide_formula("erfc", [](D x) { return erfc(x); }),
    wide_formula("erfinv", [](D x) { return erfinv(x); }),
    wide_formula("pow", [](D x, D y) { return pow(x, y); }),
    wide_formula("hypot",
                 [](D x, D y) {
                   const auto infinite = (abs(x) == kInfinity) | (abs(y) == kInfinity);
                   return infinite ? all(kWideInfinity) : sqrt(fused(x, x, y * y));
                 }),
    wide_formula("logaddexp", [](D x, D y) { return log_add_exp(x, y); }),
    wide_formula("logaddexp2", [](D x, D y) { return log_add_exp(x * kLn2, y * kLn2) / kLn2; }),
    formula("xlogy", [](F x, F y) { return (x == 0) & ~is_nan(y) ? F{} : x * log(y); }),
    formula("special_xlog1py", [](F x, F y) { return (x == 0) & ~is_nan(y) ? F{} : x * log1p(y); }),
    formula("special_entr",
            [](F x) { return x < 0 ? all(-kInfinity) : (x == 0 ? F{} : -x * log(x)); }),
};

inline constexpr std::array kSimpleArithmetic = {
    formula("add", [](F x, F y, F alpha) { return fused(y, alpha, x); }),
    formula("sub", [](F x, F y, F alpha) { return fused(-y, alpha, x); }),
    formula("addcmul", [](F x, F a, F b, F value) { return fused(value * a, b, x); }),
    formula("addcdiv", [](F x, F a, F b, F value) { return x + (value * a / b); }),
    formula("lerp", [](F from, F to, F weight) { return lerp(from, to, weight); }),
    formula("maximum", [](F x, F y) { return maximum(x, y); }),
    formula("minimum", [](F x, F y) { return minimum(x, y); }),
    formula("fmax", [](F x, F y) { return is_nan(x) ? y : at_least(x, y); }),
    formula("fmin", [](F x, F y) { return is_nan(x) ? y : at_most(x, y); }),
    formula("clamp", [](F x, F low, F high) { return clamp(x, low, high); }),
    wide_formula("fmod", [](D x, D y) { return fmod(x, y); }),
    wide_formula("remainder", [](D x, D y) { return floor_remainder(x, y); }),
    wide_formula("floor_divide", [](D x, D y) { return floor_quotient(x, y); }),
    formula("copy", [](F x) { return x; }),
    formula("square", [](F x) { return x * x; }),
    formula("cube", [](F x) { return x * x * x; }),
    formula("inverse", [](F x) { return 1.0F / x; }),
    formula("inverse_square", [](F x) { return 1.0F / (x * x); }),
    formula("product", [](F x, F y) { return x * y; }),
    formula("quotient", [](F x, F y) { return x / y; }),
};

inline constexpr std::array kActivations = {
    formula("sigmoid", [](F x) { return sigmoid(x); }),
    formula("sigmoid_backward", [](F grad, F y) { return grad * (1.0F - y) * y; }),
    formula("tanh_backward", [](F grad, F y) { return grad * fused(-y, y, all(1.0F)); }),
    formula("gelu", [](F x) { return x * normal_cdf(x); }),
    formula("gelu_backward",
            [](F grad, F x) {
              const F density = exp(-0.5F * x * x) * 0.3989422804014327F;
              return grad * fused(x, density, normal_cdf(x));
            }),
    formula("gelu_tanh", [](F x) { return x * nearly_normal_cdf(x); }),
    formula("gelu_tanh_backward",
            [](F grad, F x) {
              const F s = nearly_normal_cdf(x);
              const F slope = fused(x * x, all(3 * kGeluCubic), all(kGeluLinear));
              return grad * fused(x * s * (1.0F - s), slope, s);
            }),
    formula("silu", [](F x) { return x / (1.0F + exp(-x)); }),
    formula("silu_backward",
            [](F grad, F x) {
              const F s = sigmoid(x);
              return grad * s * fused(x, 1.0F - s, all(1.0F));
            }),
    formula("mish", [](F x) { return x * mish_factor(x); }),
    formula("mish_backward",
            [](F grad, F x) {
              const F t = mish_factor(x);
              return grad * fused(x * sigmoid(x), fused(-t, t, all(1.0F)), t);
            }),
    formula("softplus",
            [](F x, F beta, F limit) { return x * beta > limit ? x : softplus(x * beta) / beta; }),
    formula("softplus_backward",
            [](F grad, F x, F beta, F limit) {
              return x * beta > limit ? grad : grad * sigmoid(x * beta);
            }),
    formula("log_sigmoid", [](F x) { return -softplus(-x); }),
    formula("log_sigmoid_backward", [](F grad, F x) { return grad * sigmoid(-x); }),
    formula("elu",
            [](F x, F alpha, F scale, F input_scale) {
              const F below = in_double([](D wide) { return expm1(wide); }, x * input_scale);
              return x > 0 ? x * scale : below * (alpha * scale);
            }),
    formula("elu_backward",
            [](F grad, F alpha, F scale, F input_scale, F is_result, F x) {
              const F below =
                  is_result != 0 ? x + (alpha * scale) : alpha * scale * exp(x * input_scale);
              return x <= 0 ? grad * input_scale * below : grad * scale;
            }),
    formula("leaky_relu", [](F x, F slope) { return x > 0 ? x : x * slope; }),
    formula("leaky_relu_backward",
            [](F x, F grad, F slope) { return x > 0 ? grad : grad * slope; }),
    formula("hardsigmoid", [](F x) { return hard_sigmoid_times_six(x) / 6.0F; }),
    formula("hardsigmoid_backward",
            [](F grad, F x) { return ((x > -3.0F) & (x < 3.0F)) ? grad * (1.0F / 6) : F{}; }),
    formula("hardswish", [](F x) { return x * hard_sigmoid_times_six(x) / 6.0F; }),
    formula("hardswish_backward",
            [](F grad, F x) {
              return x <= -3.0F ? F{} : (x < 3.0F ? grad * ((x / 3.0F) + 0.5F) : grad);
            }),
    formula("hardtanh_backward",
            [](F grad, F x, F low, F high) { return ((x <= low) | (x >= high)) ? F{} : grad; }),
    formula("softshrink",
            [](F x, F limit) { return abs(x) <= limit ? F{} : x - times_sign(limit, x); }),
    formula("hardshrink", [](F x, F limit) { return abs(x) <= limit ? F{} : x; }),
    formula("shrink_backward", [](F grad, F x, F limit) { return abs(x) <= limit ? F{} : grad; }),
    formula("logit",
            [](F x, F low, F high) {
              return in_double([](D p) { return log(p / (1.0 - p)); },
                               x < low ? low : at_most(x, high));
            }),
    formula("logit_backward",
            [](F grad, F x, F low, F high, F outside) {
              return ((x < low) | (x > high)) ? outside : grad / (x * (1.0F - x));
            }),
};

/// Parts of the losses, the norms, the optimizers and the random kernels.
inline constexpr std::array kParts = {
    formula("squared_error", [](F x, F y) { return (x - y) * (x - y); }),
    formula("squared_error_backward", [](F grad, F x, F y, F k) { return k * (x - y) * grad; }),
    formula("huber",
            [](F x, F y, F delta, F divisor) {
              const F gap = abs(x - y);
              return gap < delta ? 0.5F * gap * gap / divisor
                                 : (divisor == delta ? gap - (0.5F * delta)
                                                     : delta * (gap - (0.5F * delta)));
            }),
    formula("huber_backward",
            [](F grad, F x, F y, F delta, F divisor, F k) {
              const F gap = x - y;
              const F far = divisor == delta ? all(1.0F) : delta;
              return k * (abs(gap) >= delta ? times_sign(far, gap) : gap / divisor) * grad;
            }),
    formula("cross_entropy",
            [](F p, F y) {
              const F floor = all(-100.0F);
              return ((y - 1.0F) * at_least(log1p(-p), floor)) - (y * at_least(log(p), floor));
            }),
    formula(
        "cross_entropy_backward",
        [](F grad, F p, F y) { return grad * (p - y) / at_least((1.0F - p) * p, all(1e-12F)); }),
    formula("gap", [](F x, F y) { return abs(x - y); }),
    formula("gap_backward",
            [](F grad, F x, F y) { return x == y ? F{} : times_sign(grad, x - y); }),
    formula("shifted_exp", [](F x, F shift) { return exp(x - shift); }),
    formula("softmax_backward", [](F grad, F y, F sum) { return y * (grad - sum); }),
    formula("log_softmax_backward", [](F grad, F y, F sum) { return fused(-exp(y), sum, grad); }),
    wide_formula("root", [](D x, D p) { return pow(x, 1.0 / p); }),
    formula("normalize", [](F x, F mean, F scale, F bias) { return fused(x - mean, scale, bias); }),
    formula("normalize_backward",
            [](F grad, F x, F mean, F scale, F slope, F shift) {
              return fused(grad, scale, -fused(x - mean, slope, shift));
            }),
    formula("second_moment",
            [](F v, F grad, F keep, F take) { return fused(take * grad, grad, keep * v); }),
    formula("adam",
            [](F weight, F m, F v, F keep, F step, F correction, F eps) {
              return (weight * keep) - (step * m / fused(sqrt(v), correction, eps));
            }),
    formula("mix", [](F x, F y, F keep, F take) { return fused(take, y, keep * x); }),
    formula("gated_tanh", [](F gate, F cell) { return gate * tanh(cell); }),
    formula("gate_gradient", [](F grad, F x, F gate) { return grad * x * (1.0F - gate) * gate; }),
    formula("candidate_gradient",
            [](F grad, F gate, F y) { return grad * gate * fused(-y, y, all(1.0F)); }),
    formula("cell_gradient",
            [](F later, F grad, F gate, F y) {
              return fused(grad * gate, fused(-y, y, all(1.0F)), later);
            }),
    formula("ctc_advance",
            [](F stay, F step, F leap, F leap_cost, F score) {
              const F top = at_least(at_least(stay, step), leap + leap_cost);
              const F shift = top == -kInfinity ? F{} : top;
              const F sum = exp(stay - shift) + exp(step - shift) + exp(leap + leap_cost - shift);
              return log(sum) + shift + score;
            }),
    formula("is_below", [](F u, F p) { return u < p ? all(1.0F) : F{}; }),
    formula("exponential", [](F u, F rate) { return -log(u) / rate; }),
    // This is the transform of Box and Muller. `phase` is 0 for its cosine and 1/4 for its sine.
    formula("normal",
            [](F near, F angle, F phase, F deviation, F mean) {
              const auto wave = [](D turns) { return cos_of_turns(turns - rounded(turns)); };
              return fused(sqrt(-2.0F * log(near)) * in_double(wave, angle - phase), deviation,
                           mean);
            }),
};

inline const Formula* formula_number(int64_t number) {
  const Formula* found = nullptr;
  const auto search = [&](const auto& table) {
    const auto size = static_cast<int64_t>(table.size());
    found = number >= 0 && number < size ? &table[number] : found;
    number -= size;
  };
  search(kElementaryFunctions);
  search(kSimpleArithmetic);
  search(kActivations);
  search(kParts);
  return found;
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
// NOLINTEND(readability-avoid-nested-conditional-operator)
