// The losses that torch does not compute from other ops.
#include <ATen/core/Reduction.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

/// The float32 losses, or their sum or their mean, in the dtype in which the op computes.
Tensor reduced(const Tensor& losses, int64_t reduction, const Tensor& x, const Tensor& y) {
  const Tensor result = reduction == at::Reduction::None ? losses : total_of(losses);
  if (reduction == at::Reduction::Mean) {
    apply_formula("quotient", {result, static_cast<double>(losses.numel())}, result);
  }
  return result.to(at::result_type(x, y));
}

/// What each loss counts for in the reduced one.
double share_of(const Tensor& x, int64_t reduction) {
  return reduction == at::Reduction::Mean ? 1 / static_cast<double>(x.numel()) : 1;
}

Tensor squared_error(const Tensor& x, const Tensor& y, int64_t reduction) {
  return reduced(apply_formula("squared_error", {widened(x), widened(y)}), reduction, x, y);
}

Tensor squared_error_backward(const Tensor& grad, const Tensor& x, const Tensor& y,
                              int64_t reduction) {
  const Tensor dx =
      apply_formula("squared_error_backward", {grad, x, widened(y), 2 * share_of(x, reduction)});
  return rounded_as(dense_floats(dx), x);
}

/// The smooth L1 loss is Huber's, divided by its threshold.
template <bool kSmooth>
Tensor huber(const Tensor& x, const Tensor& y, int64_t reduction, double delta) {
  expect(kSmooth ? delta >= 0 : delta > 0);
  return reduced(apply_formula("huber", {widened(x), widened(y), delta, kSmooth ? delta : 1}),
                 reduction, x, y);
}

template <bool kSmooth>
Tensor huber_backward(const Tensor& grad, const Tensor& x, const Tensor& y, int64_t reduction,
                      double delta) {
  return rounded_as(apply_formula("huber_backward", {grad, x, widened(y), delta,
                                                     kSmooth ? delta : 1, share_of(x, reduction)}),
                    x);
}

Tensor binary_cross_entropy(const Tensor& p, const Tensor& y, const MaybeTensor& weight,
                            int64_t reduction) {
  const auto is_probability = [](const Tensor& t) {
    return t.ge(0).logical_and_(t.le(1)).all().item<bool>();
  };
  expect(p.dtype() == y.dtype() && p.numel() == y.numel() && is_probability(p) &&
         is_probability(y));
  const Tensor losses = apply_formula("cross_entropy", {p, y.reshape_as(p)});
  return reduced(weight ? losses.mul_(*weight) : losses, reduction, p, y);
}

Tensor binary_cross_entropy_backward(const Tensor& grad, const Tensor& p, const Tensor& y,
                                     const MaybeTensor& weight, int64_t reduction) {
  const Tensor dp = apply_formula("cross_entropy_backward", {grad, p, y.reshape_as(p)},
                                  at::empty_like(p, at::kFloat));
  const Tensor weighted = weight ? dp.mul_(*weight) : dp;
  return rounded_as(reduction == at::Reduction::Mean ? weighted.div_(p.numel()) : weighted, p);
}

/// The loss and the total weight, for images if kImages, and else for rows.
template <bool kImages>
Pair negative_log_likelihood(const Tensor& x, const Tensor& given, const MaybeTensor& weight,
                             int64_t reduction, int64_t ignored) {
  const int64_t dim = x.dim() == 1 ? 0 : 1;
  const Tensor target = x.dim() == 1 && given.numel() == 1 ? given.reshape({}) : given;
  Integers shape = x.sizes().vec();
  expect(kImages ? x.dim() == 4 : x.dim() == 1 || x.dim() == 2);
  shape.erase(shape.begin() + dim);
  expect(target.sizes() == shape &&
         (target.scalar_type() == at::kLong || (!kImages && target.scalar_type() == at::kByte)) &&
         (!weight ||
          (weight->dim() == 1 && weight->numel() == x.size(dim) && weight->dtype() == x.dtype())));
  const Tensor left_out = target.to(at::kLong).eq(ignored);
  const Tensor classes = target.to(at::kLong).masked_fill(left_out, 0);
  // An unknown class makes gather() throw.
  const Tensor picked = widened(x.gather(dim, classes.unsqueeze(dim)).squeeze(dim));
  const Tensor weights = weight ? widened(weight->take(classes)).masked_fill_(left_out, 0)
                                : widened(left_out.logical_not());
  const Tensor losses = picked.mul_(weights).neg_().masked_fill_(left_out, 0);
  if (reduction == at::Reduction::None && x.dim() > 1) {
    return {rounded_as(losses, x), at::zeros({}, x.options())};
  }
  const Tensor total = total_of(weights);
  const Tensor sum = total_of(losses);
  return {rounded_as(reduction == at::Reduction::Mean ? sum.div_(total) : sum, x),
          rounded_as(total, x)};
}

/// The rows of a multi-class margin loss, and what both of its passes need.
struct Margins {
  Tensor classes;
  /// By how much each other class is within the margin of the right one, or 0.
  Tensor excess;
  /// The weight of each row, over the number of classes.
  Tensor weights;

  Margins(const Tensor& x, const Tensor& target, const at::Scalar& p, const at::Scalar& margin,
          const MaybeTensor& weight) {
    expect(x.dim() <= 2 && target.dim() <= 1 && target.scalar_type() == at::kLong &&
           (p.equal(1) || p.equal(2)));
    const Tensor rows = widened(x).reshape({-1, x.dim() == 0 ? 1 : x.size(-1)});
    expect(target.numel() == rows.size(0) &&
           (!weight || (weight->dim() <= 1 && weight->numel() == rows.size(1))));
    classes = target.reshape({-1, 1});
    excess = (margin - rows.gather(1, classes) + rows).clamp_min_(0).scatter_(1, classes, 0);
    weights = (weight ? widened(weight->take(classes)) : rows.new_ones({1, 1})) / rows.size(1);
  }
};

Tensor margin_loss(const Tensor& x, const Tensor& target, const at::Scalar& p,
                   const at::Scalar& margin, const MaybeTensor& weight, int64_t reduction) {
  const Margins m(x, target, p, margin, weight);
  const Tensor losses = m.excess.pow(p).sum(1, /*keepdim=*/true) * m.weights;
  return reduced(losses.view(target.sizes()), reduction, x, x);
}

Tensor margin_loss_backward(const Tensor& grad, const Tensor& x, const Tensor& target,
                            const at::Scalar& p, const at::Scalar& margin,
                            const MaybeTensor& weight, int64_t reduction) {
  const Margins m(x, target, p, margin, weight);
  const Tensor slopes = p.equal(1) ? widened(m.excess.gt(0)) : m.excess * 2;
  slopes.scatter_(1, m.classes, slopes.sum(1, /*keepdim=*/true).neg_());
  const Tensor scale = widened(grad).reshape({-1, 1}) * m.weights * share_of(target, reduction);
  return rounded_as((slopes * scale).contiguous().view(x.sizes()), x);
}

}  // namespace

void add_losses(Table& table) {
  table["mse_loss"] = computed_by(squared_error);
  table["mse_loss_backward"] = computed_by(squared_error_backward);
  table["huber_loss"] = computed_by(huber<false>);
  table["huber_loss_backward"] = computed_by(huber_backward<false>);
  table["smooth_l1_loss"] = computed_by(huber<true>);
  table["smooth_l1_loss_backward"] = computed_by(huber_backward<true>);
  table["binary_cross_entropy"] = computed_by(binary_cross_entropy);
  table["binary_cross_entropy_backward"] = computed_by(binary_cross_entropy_backward);
  table["multi_margin_loss"] = computed_by(margin_loss);
  table["multi_margin_loss_backward"] = computed_by(margin_loss_backward);
  table["nll_loss_forward"] = computed_by(negative_log_likelihood<false>);
  table["nll_loss2d_forward"] = computed_by(negative_log_likelihood<true>);
}

}  // namespace samestep::portable
