// Elementwise ops. A TensorIterator gives them torch's rules for shapes, strides and dtypes.
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "base/lists.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// Whether an op gives floats for tensors of integers.
enum class Promotion : uint8_t { Never, ByItsScalars, Always };

/// Applies a formula to tensors and scalars, or declines if the result's dtype is not ours.
std::optional<Results> elementwise(const arithmetic::Formula& formula, Arguments values,
                                   const Tensor& target, Promotion promotion) {
  at::native::ResultTypeState state;
  bool promotes = promotion == Promotion::Always;
  for (const IValue& value : values) {
    state =
        value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state) : state;
    promotes = promotes || (promotion == Promotion::ByItsScalars && value.isDouble());
  }
  const at::ScalarType dtype = at::native::result_type(state);
  const bool promoted = promotes && at::isIntegralType(dtype, /*includeBool=*/true);
  if (!is_ours(promoted ? c10::get_default_dtype_as_scalartype() : dtype)) {
    return std::nullopt;
  }
  at::TensorIteratorConfig config;
  config.add_output(target)
      .promote_inputs_to_common_dtype(true)
      .promote_integer_inputs_to_float(promotes)
      .cast_common_dtype_to_outputs(true)
      .enforce_safe_casting_to_output(true);
  c10::SmallVector<Input, 6> inputs;
  for (const IValue& value : values) {
    if (value.isTensor()) {
      config.add_const_input(value.toTensor());
      inputs.emplace_back(value.toTensor());
    } else {
      inputs.emplace_back(value.toScalar().toFloat());
    }
  }
  at::TensorIterator iterator = config.build();
  if (!target.defined()) {
    prefer_huge_pages(iterator.output());
  }
  run_formula(formula, iterator, inputs);
  iterator.cast_outputs();
  return Results{target.defined() ? target : iterator.output()};
}

/// The row of an op whose first arguments are those of the formula. It declines a call for which
/// `is_valid` is false.
Row formula_row(const char* name, Promotion promotion, bool (*is_valid)(Arguments) = nullptr) {
  const arithmetic::Formula& formula = formula_named(name);
  const auto compute = [&formula, promotion, is_valid](const Call& call) {
    return is_valid == nullptr || is_valid(call.arguments)
               ? elementwise(formula, call.arguments.slice(0, formula.arguments), call.target,
                             promotion)
               : std::nullopt;
  };
  return {.compute = compute, .checks_dtypes = true};
}

/// The row of an op for which `choose` returns the formula's name and its arguments.
template <typename Choose>
Row chosen_row(Promotion promotion, Choose choose) {
  const auto compute = [promotion, choose](const Call& call) {
    const auto [name, values] = choose(call.arguments);
    return elementwise(formula_named(name), values, call.target, promotion);
  };
  return {.compute = compute, .checks_dtypes = true};
}
using Chosen = std::pair<const char*, c10::SmallVector<IValue, 6>>;

double number(const IValue& value) {
  return value.toScalar().toDouble();
}

Chosen power(Arguments a) {
  // Common exponents have quicker formulas, as in torch. So a root of minus infinity is NaN.
  static constexpr std::array<std::pair<double, const char*>, 7> kQuick = {
      {{2, "square"},
       {3, "cube"},
       {1, "copy"},
       {0.5, "sqrt"},
       {-0.5, "rsqrt"},
       {-1, "inverse"},
       {-2, "inverse_square"}}};
  for (const auto& [exponent, name] : kQuick) {
    if (!a[1].isTensor() && number(a[1]) == exponent) {
      return {name, {a[0]}};
    }
  }
  return {"pow", {a[0], a[1]}};
}

Chosen clamp(const IValue& x, const IValue& low, const IValue& high) {
  expect(!low.isNone() || !high.isNone());
  if (low.isNone() || high.isNone()) {
    return {low.isNone() ? "minimum" : "maximum", {x, low.isNone() ? high : low}};
  }
  return {"clamp", {x, low, high}};
}

/// The formula `exact` or, for GELU's approximation, `approximate`.
const char* gelu_form(const IValue& form, const char* exact, const char* approximate) {
  expect(form.toStringRef() == "none" || form.toStringRef() == "tanh");
  return form.toStringRef() == "none" ? exact : approximate;
}

Pair log_sigmoid(const Tensor& x) {
  // torch keeps a second result for the backward pass. Ours needs none, but torch's may get it.
  return {apply_formula("log_sigmoid", {x}, at::empty(x.sizes(), x.options())),
          apply_formula("exp", {x.abs().neg_()}, at::empty(x.sizes(), x.options()))};
}

Tensor glu(const Tensor& x, int64_t dim) {
  expect(x.dim() > 0 && x.size(dim) % 2 == 0);
  const std::vector<Tensor> halves = x.chunk(2, dim);
  return rounded_as(apply_formula("sigmoid", {halves[1]}).mul_(halves[0]), x);
}

Tensor glu_backward(const Tensor& grad, const Tensor& x, int64_t dim) {
  expect(x.dim() > 0 && x.size(dim) % 2 == 0);
  const std::vector<Tensor> halves = x.chunk(2, dim);
  const Tensor gate = apply_formula("sigmoid", {halves[1]});
  const Tensor second = apply_formula("sigmoid_backward", {widened(grad) * halves[0], gate});
  return rounded_as(at::cat({gate * grad, second}, dim).contiguous(), x);
}

void add_arithmetic(Table& table) {
  for (const std::string& name : words_of(
           "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh "
           "asinh acosh atanh erf erfc erfinv sqrt rsqrt sigmoid xlogy special_xlog1py "
           "special_entr")) {
    table[name] = formula_row(name.c_str(), Promotion::Always);
  }
  for (const std::string& name : words_of("add sub addcmul addcdiv maximum minimum fmax fmin hypot "
                                          "logaddexp logaddexp2 fmod floor_divide")) {
    table[name] = formula_row(name.c_str(), Promotion::Never);
  }
  table["remainder"] = formula_row("remainder", Promotion::ByItsScalars);
  table["pow"] = chosen_row(Promotion::ByItsScalars, power);
  table["lerp"] = formula_row("lerp", Promotion::Never, [](Arguments a) {
    const auto fits = [&](const IValue& other) {
      return !other.isTensor() || other.toTensor().dtype() == a[0].toTensor().dtype();
    };
    return fits(a[1]) && (fits(a[2]) || a[2].toTensor().dim() == 0);
  });
  // Which of two zeros torch's kernels return depends on where in a vector they lie.
  table["clamp"] =
      chosen_row(Promotion::ByItsScalars, [](Arguments a) { return clamp(a[0], a[1], a[2]); });
  table["clamp_min"] = formula_row("maximum", Promotion::ByItsScalars);
  table["clamp_max"] = formula_row("minimum", Promotion::ByItsScalars);

  // These round once, unless a factor or complex numbers make it twice.
  for (const char* name : {"add", "sub"}) {
    table[name].is_exact = [](Arguments a) { return a[2].toScalar().equal(1); };
  }
  for (const char* name : {"mul", "reciprocal", "abs", "sgn"}) {
    table[name].is_exact = [](Arguments /*arguments*/) { return true; };
  }
  table["div"] = formula_row("floor_divide", Promotion::Never,
                             [](Arguments a) { return a[2].toStringRef() == "floor"; });
  table["div"].is_exact = [](Arguments a) {
    return a.size() < 3 || !a[2].isString() || a[2].toStringRef() == "trunc";
  };
}

void add_activations(Table& table) {
  for (const std::string& name :
       words_of("sigmoid_backward tanh_backward silu silu_backward mish mish_backward softplus "
                "softplus_backward elu leaky_relu hardsigmoid hardsigmoid_backward hardswish "
                "hardswish_backward hardtanh_backward hardshrink log_sigmoid_backward")) {
    table[name] = formula_row(name.c_str(), Promotion::Never);
  }
  table["softshrink"] =
      formula_row("softshrink", Promotion::Never, [](Arguments a) { return number(a[1]) >= 0; });
  table["softshrink_backward"] = formula_row("shrink_backward", Promotion::Never);
  table["hardshrink_backward"] = formula_row("shrink_backward", Promotion::Never);
  // After an op in place with a negative slope, its result no longer tells the input's sign.
  table["elu_backward"] = formula_row("elu_backward", Promotion::Never, [](Arguments a) {
    return !a[4].toBool() || number(a[1]) >= 0;
  });
  // The input comes first, because in torch it decides how the result lies in memory.
  table["leaky_relu_backward"] = chosen_row(Promotion::Never, [](Arguments a) {
    expect(!a[3].toBool() || number(a[2]) >= 0);
    return Chosen("leaky_relu_backward", {a[1], a[0], a[2]});
  });
  table["gelu"] = chosen_row(Promotion::Never, [](Arguments a) {
    return Chosen(gelu_form(a[1], "gelu", "gelu_tanh"), {a[0]});
  });
  table["gelu_backward"] = chosen_row(Promotion::Never, [](Arguments a) {
    return Chosen(gelu_form(a[2], "gelu_backward", "gelu_tanh_backward"), {a[0], a[1]});
  });
  table["logit"] = chosen_row(Promotion::Always, [](Arguments a) {
    const bool clamps = !a[1].isNone() && number(a[1]) >= 0;
    return clamps ? Chosen("logit", {a[0], a[1], 1.0F - a[1].toScalar().toFloat()})
                  : Chosen("logit", {a[0], -kUnbounded, kUnbounded});
  });
  table["logit_backward"] = chosen_row(Promotion::Never, [](Arguments a) {
    const bool clamps = !a[2].isNone() && number(a[2]) >= 0;
    return clamps
               ? Chosen("logit_backward", {a[0], a[1], a[2], 1.0F - a[2].toScalar().toFloat(), 0})
               : Chosen("logit_backward", {a[0], a[1], 0, 1, std::nan("")});
  });
  table["log_sigmoid_forward"] = computed_by(log_sigmoid);
  table["glu"] = computed_by(glu);
  table["glu_backward"] = computed_by(glu_backward);
}

}  // namespace

void add_elementwise(Table& table) {
  add_arithmetic(table);
  add_activations(table);
}

}  // namespace samestep::portable
