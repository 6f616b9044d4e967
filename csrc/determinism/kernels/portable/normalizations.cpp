// Batch, group, layer and weight normalization. Each takes the mean first, and then the variance
// from the deviations, which loses no digits where the mean is large.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>

#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

/// The dtype in which torch returns the statistics: that of the parameters, which may be float32
/// for an input in half precision. Each parameter must have `count` elements.
at::ScalarType statistics_dtype(const Tensor& x, int64_t count,
                                std::initializer_list<MaybeTensor> parameters) {
  MaybeDtype dtype;
  for (const MaybeTensor& parameter : parameters) {
    if (parameter) {
      const at::ScalarType own = parameter->scalar_type();
      expect(parameter->numel() == count && own == dtype.value_or(own) &&
             (own == x.scalar_type() || own == at::kFloat));
      dtype = own;
    }
  }
  expect(is_ours(x.scalar_type()));
  return dtype.value_or(x.scalar_type());
}

/// A parameter in float32 and in this shape, or `neutral` in its place.
Tensor parameter_or(const MaybeTensor& parameter, at::IntArrayRef shape, double neutral) {
  return parameter ? dense_floats(*parameter).view(shape) : at::full(shape, neutral, at::kFloat);
}

/// 1 / sqrt(variance + eps), in float64.
Tensor inverse_deviation(const Tensor& variance, double eps) {
  return wide_roots(variance.to(at::kDouble) + eps).reciprocal_();
}

/// The shape in which a number for each channel goes with `x`.
Integers channel_shape(const Tensor& x) {
  expect(x.dim() >= 2);
  Integers shape(x.dim(), 1);
  shape[1] = x.size(1);
  return shape;
}

constexpr Dimensions kAllButChannels(~uint64_t{2});

/// The new tensor for a batch or group norm's result.
Tensor result_like(const Tensor& x) {
  Tensor result = at::empty(x.sizes(), x.options(), x.suggest_memory_format());
  prefer_huge_pages(result);
  return result;
}

Triple batch_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                  const MaybeTensor& running_mean, const MaybeTensor& running_var, bool training,
                  double momentum, double eps) {
  const Integers shape = channel_shape(input);
  const at::ScalarType dtype =
      statistics_dtype(input, shape[1], {weight, bias, running_mean, running_var});
  expect(running_mean.has_value() == running_var.has_value() && (training || running_mean));
  const auto normalized = [&](const Tensor& mean, const Tensor& scale) {
    return apply_formula(
        "normalize",
        {input, mean, widened(weight ? scale * parameter_or(weight, shape, 1) : scale),
         bias ? Input(parameter_or(bias, shape, 0)) : Input(0)},
        result_like(input));
  };
  if (!training) {
    const Tensor scale = inverse_deviation(parameter_or(running_var, shape, 1), eps);
    return {normalized(parameter_or(running_mean, shape, 0), scale), at::empty({0}, dtype),
            at::empty({0}, dtype)};
  }
  const Moments moments(widened(input), kAllButChannels);
  const Tensor scale = inverse_deviation(moments.squares / moments.count, eps);
  const Tensor out = normalized(moments.mean, scale);
  const Tensor mean = moments.mean.view(-1);
  if (running_mean && running_var) {
    const Tensor variance = widened(moments.squares.view(-1) / (moments.count - 1));
    apply_formula("mix", {*running_mean, mean, 1 - momentum, momentum}, *running_mean);
    apply_formula("mix", {*running_var, variance, 1 - momentum, momentum}, *running_var);
  }
  return {out, mean.to(dtype), scale.view(-1).to(dtype)};
}

Triple batch_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                           const MaybeTensor& running_mean, const MaybeTensor& running_var,
                           const MaybeTensor& saved_mean, const MaybeTensor& saved_scale,
                           bool training, double eps, std::array<bool, 3> wanted) {
  const Integers shape = channel_shape(input);
  const MaybeTensor& center = training ? saved_mean : running_mean;
  const MaybeTensor& spread = training ? saved_scale : running_var;
  const at::ScalarType dtype = statistics_dtype(input, shape[1], {weight, center, spread});
  expect(center && spread && grad.sizes() == input.sizes());
  const Tensor mean = parameter_or(center, shape, 0);
  Tensor inverse = parameter_or(spread, shape, 1);
  inverse = training ? inverse : inverse_deviation(inverse, eps);
  const Tensor x = dense_floats(input, input.suggest_memory_format());
  const Tensor dy = dense_floats(grad, input.suggest_memory_format());
  const Tensor db = wide_sums_of(Term::Value, dy, kAllButChannels);
  const Tensor dw = wide_sums_of(Term::Product, x, kAllButChannels, mean, dy).mul_(inverse);
  const Tensor scale = widened(weight ? inverse * parameter_or(weight, shape, 1) : inverse);
  Tensor dx;
  if (wanted[0] && training) {
    const int64_t count = x.numel() / shape[1];
    const Tensor share = scale.to(at::kDouble) / count;
    dx = apply_formula(
        "normalize_backward",
        {dy, x, mean, scale, widened((dw * inverse).mul_(share)), widened(db * share)},
        result_like(input));
  } else if (wanted[0]) {
    dx = apply_formula("normalize", {dy, 0, scale, 0}, result_like(input));
  }
  return {dx, wanted[1] ? dw.view(-1).to(dtype) : Tensor(),
          wanted[2] ? db.view(-1).to(dtype) : Tensor()};
}

/// Compilers use this form, of which one overload lacks the running statistics.
std::optional<Results> batch_norm_of_compilers(const Call& call) {
  std::vector<IValue> arguments = call.arguments.vec();
  if (arguments.size() == 6) {
    arguments.insert(arguments.begin() + 3, 2, IValue());
  }
  return computed_by(batch_norm).compute({.arguments = arguments, .target = {}});
}

/// This form has a fourth result, in which only cuDNN keeps anything.
auto batch_norm_with_update(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                            const Tensor& mean, const Tensor& variance, double momentum,
                            double eps) {
  return std::tuple_cat(
      batch_norm(input, weight, bias, mean, variance, /*training=*/true, momentum, eps),
      std::tuple(at::empty({0}, at::kByte)));
}

/// A group norm's tensor as [image][group][channel][pixel].
Tensor in_groups(const Tensor& x, int64_t images, int64_t channels, int64_t pixels,
                 int64_t groups) {
  expect(groups > 0 && channels % groups == 0 && x.numel() == images * channels * pixels);
  return x.view({images, groups, channels / groups, pixels});
}

Triple group_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                  int64_t images, int64_t channels, int64_t pixels, int64_t groups, double eps) {
  const at::ScalarType dtype = statistics_dtype(input, channels, {weight, bias});
  const Tensor x = in_groups(dense_floats(input), images, channels, pixels, groups);
  const Integers shape = {groups, channels / groups, 1};
  const Moments moments(x, Dimensions().set(2).set(3));
  const Tensor inverse = widened(inverse_deviation(moments.squares / moments.count, eps));
  const Tensor out = empty_floats(input.sizes());
  apply_formula(
      "normalize",
      {x, moments.mean, inverse * parameter_or(weight, shape, 1), parameter_or(bias, shape, 0)},
      out.view(x.sizes()));
  return {rounded_as(dense_floats(out, input.suggest_memory_format()), input),
          moments.mean.view({images, groups}).to(dtype), inverse.view({images, groups}).to(dtype)};
}

Triple group_norm_backward(const Tensor& grad, const Tensor& input, const Tensor& saved_mean,
                           const Tensor& saved_inverse, const MaybeTensor& weight, int64_t images,
                           int64_t channels, int64_t pixels, int64_t groups,
                           std::array<bool, 3> wanted) {
  const Tensor x = in_groups(dense_floats(input), images, channels, pixels, groups);
  const Tensor dy = in_groups(dense_floats(grad), images, channels, pixels, groups);
  const Tensor mean = parameter_or(saved_mean, {images, groups, 1, 1}, 0);
  const Tensor inverse = parameter_or(saved_inverse, {images, groups, 1, 1}, 1);
  const Tensor w = parameter_or(weight, {groups, channels / groups, 1}, 1);
  // Each image's share of the gradients of the bias and the weight.
  const Tensor db = sums_of(Term::Value, dy, Dimensions().set(3));
  const Tensor dw =
      sums_of(Term::Product, x, Dimensions().set(3), mean.expand_as(db), dy).mul_(inverse);
  Tensor dx;
  if (wanted[0]) {
    const Tensor share =
        apply_formula("quotient", {inverse, static_cast<double>(x.size(2) * pixels)});
    const auto over_group = [&](const Tensor& t) {
      return sums_of(Term::Value, t * w, Dimensions().set(2)).mul_(share);
    };
    dx = empty_floats(input.sizes());
    apply_formula("normalize_backward",
                  {dy, x, mean, inverse * w, over_group(dw).mul_(inverse), over_group(db)},
                  dx.view(x.sizes()));
    dx = rounded_as(dense_floats(dx, input.suggest_memory_format()), input);
  }
  const auto over_images = [&](const Tensor& t) {
    return rounded_as(sums_of(Term::Value, t, Dimensions().set(0)).view(-1),
                      weight.value_or(saved_mean));
  };
  return {dx, wanted[1] ? over_images(dw) : Tensor(), wanted[2] ? over_images(db) : Tensor()};
}

/// A layer norm's input as rows.
arithmetic::Rows normalized_rows(const Tensor& x, const Integers& shape, const MaybeTensor& weight,
                                 const MaybeTensor& bias) {
  expect(!shape.empty() && x.dim() >= std::ssize(shape) &&
         x.sizes().slice(x.dim() - shape.size()) == shape &&
         (!weight || weight->sizes() == shape) && (!bias || bias->sizes() == shape));
  const int64_t length = c10::multiply_integers(shape);
  return {.count = x.numel() / length, .length = length};
}

Triple layer_norm(const Tensor& input, const Integers& shape, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps) {
  const arithmetic::Rows rows = normalized_rows(input, shape, weight, bias);
  const at::ScalarType dtype = statistics_dtype(input, rows.length, {weight, bias});
  Integers statistics = input.sizes().vec();
  std::fill(statistics.end() - std::ssize(shape), statistics.end(), 1);
  const Tensor out = empty_floats(input.sizes());
  const Tensor mean = empty_floats(statistics);
  const Tensor inverse = empty_floats(statistics);
  math().layer_norm({.rows = rows,
                     .x = floats_of(dense_floats(input)),
                     .weight = floats_of(parameter_or(weight, shape, 1)),
                     .bias = floats_of(parameter_or(bias, shape, 0)),
                     .mean = floats_of(mean),
                     .inverse_deviation = floats_of(inverse)},
                    static_cast<float>(eps), floats_of(out));
  return {rounded_as(out, input), mean.to(dtype), inverse.to(dtype)};
}

Triple layer_norm_backward(const Tensor& grad, const Tensor& input, const Integers& shape,
                           const Tensor& saved_mean, const Tensor& saved_inverse,
                           const MaybeTensor& weight, const MaybeTensor& bias,
                           std::array<bool, 3> wanted) {
  const arithmetic::Rows rows = normalized_rows(input, shape, weight, bias);
  expect(grad.sizes() == input.sizes() && saved_mean.numel() == rows.count &&
         saved_inverse.numel() == rows.count);
  const Tensor x = dense_floats(input);
  const Tensor dy = dense_floats(grad);
  const Tensor mean = dense_floats(saved_mean);
  const Tensor inverse = dense_floats(saved_inverse);
  Tensor dx;
  if (wanted[0]) {
    dx = empty_floats(input.sizes());
    math().layer_norm_backward({.rows = rows,
                                .x = floats_of(x),
                                .weight = floats_of(parameter_or(weight, shape, 1)),
                                .bias = nullptr,
                                .mean = floats_of(mean),
                                .inverse_deviation = floats_of(inverse)},
                               floats_of(dy), floats_of(dx));
  }
  const auto over_rows = [&](arithmetic::Sums sums, const MaybeTensor& parameter) {
    sums.pieces = rows.count;
    sums.columns = rows.length;
    return rounded_as(all_sums(sums).resize_(shape), parameter.value_or(input));
  };
  return {rounded_as(dx, input),
          wanted[1] ? over_rows({.term = Term::Normalized,
                                 .x = floats_of(x),
                                 .y = floats_of(dy),
                                 .centers = floats_of(mean),
                                 .scales = floats_of(inverse)},
                                weight)
                    : Tensor(),
          wanted[2] ? over_rows({.x = floats_of(dy)}, bias) : Tensor()};
}

Pair weight_norm(const Tensor& v, const Tensor& g, int64_t dim) {
  const Tensor norms = sums_of(Term::Square, v, Dimensions().set().reset(dim)).sqrt_();
  return {rounded_as(v * (g.reshape_as(norms) / norms), v).contiguous(), norms.view_as(g)};
}

Pair weight_norm_backward(const Tensor& grad, const Tensor& v, const Tensor& g,
                          const Tensor& saved_norms, int64_t dim) {
  const Tensor along = sums_of(Term::Product, v, Dimensions().set().reset(dim), {}, grad);
  const Tensor norms = widened(saved_norms).reshape_as(along);
  const Tensor scale = g.reshape_as(norms) / norms;
  const Tensor dg = along / norms;
  const Tensor dv = apply_formula("normalize_backward", {grad, v, 0, scale, scale * dg / norms, 0},
                                  at::empty(v.sizes(), v.options()));
  return {dv, rounded_as(dg.view_as(g), g)};
}

}  // namespace

void add_normalizations(Table& table) {
  table["native_batch_norm"] = computed_by(batch_norm);
  table["_native_batch_norm_legit"] = {.compute = batch_norm_of_compilers};
  table["_batch_norm_with_update"] = computed_by(batch_norm_with_update);
  table["native_batch_norm_backward"] = table["batch_norm_backward"] =
      computed_by(batch_norm_backward);
  table["native_group_norm"] = computed_by(group_norm);
  table["native_group_norm_backward"] = computed_by(group_norm_backward);
  table["native_layer_norm"] = computed_by(layer_norm);
  table["native_layer_norm_backward"] = computed_by(layer_norm_backward);
  table["_weight_norm_interface"] = computed_by(weight_norm);
  table["_weight_norm_interface_backward"] = computed_by(weight_norm_backward);
}

}  // namespace samestep::portable
