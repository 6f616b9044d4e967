// Stand-ins for the kernels that add many terms into a few totals: histograms, and the 2-D NLL
// loss.
#include <ATen/core/Reduction.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/nll_loss2d_forward.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/stand_ins/kernels.h"

namespace samestep::stand_ins {

std::tuple<Tensor, Tensor> nll_loss2d(const Tensor& input, const Tensor& target,
                                      const std::optional<Tensor>& weight, int64_t reduction,
                                      int64_t ignored) {
  // Without a reduction torch's kernel is deterministic, and it checks all the arguments.
  const Tensor each =
      std::get<0>(at::nll_loss2d_forward(input, target, weight, at::Reduction::None, ignored));
  const at::ScalarType wide = at::toOpMathType(input.scalar_type());
  const Tensor counted = target.ne(ignored).flatten();
  Tensor total;
  if (weight && weight->defined()) {
    const Tensor classes = target.flatten().to(at::kLong).clamp(0, weight->numel() - 1);
    total = at::where(counted, weight->flatten().index_select(0, classes), 0).sum(wide);
  } else {
    total = counted.count_nonzero().to(wide);
  }
  const Tensor sum = each.sum(wide);
  return {(reduction == at::Reduction::Mean ? sum.div(total) : sum).to(input.scalar_type()),
          total.to(input.scalar_type())};
}

Tensor bincount(const Tensor& input, const std::optional<Tensor>& weights, int64_t least_length) {
  TORCH_CHECK(least_length >= 0, "bincount: minlength must be at least 0; got ", least_length, ".");
  TORCH_CHECK(input.dim() == 1 && at::isIntegralType(input.scalar_type(), /*includeBool=*/false),
              "bincount: the input must be 1-D and of integers; got ", input.scalar_type(), " of ",
              input.sizes(), ".");
  if (input.numel() == 0) {
    return at::zeros({least_length}, input.options().dtype(at::kLong));
  }
  const Tensor given = weights.value_or(Tensor());
  TORCH_CHECK(given.sizes() == input.sizes(), "bincount: the weights must have the input's shape ",
              input.sizes(), "; got ", given.sizes(), ".");
  const auto [low, high] = at::aminmax(input);
  TORCH_CHECK(low.item<int64_t>() >= 0, "bincount: the input must not be negative; got ",
              low.item<int64_t>(), ".");
  const Tensor terms = given.scalar_type() == at::kFloat ? given : given.to(at::kDouble);
  return at::zeros({std::max(high.item<int64_t>() + 1, least_length)}, terms.options())
      .scatter_add_(0, input.to(at::kLong), terms);
}

Tensor histc(const Tensor& input, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  TORCH_CHECK(bins > 0, "histc: bins must be at least 1; got ", bins, ".");
  const Tensor values = widened(input).flatten();
  double low = min.toDouble();
  double high = max.toDouble();
  if (low == high && values.numel() > 0) {
    const auto [least, most] = at::aminmax(values);
    low = least.item<double>();
    high = most.item<double>();
  }
  if (low == high) {
    low -= 1;
    high += 1;
  }
  TORCH_CHECK(std::isfinite(low) && std::isfinite(high) && low < high,
              "histc: the range must be finite, and min less than max; got [", low, ", ", high,
              "].");
  // The width is rounded as the values are, so that one at an edge falls where torch puts it. It is
  // a tensor, because CUDA divides by a number by multiplying with its reciprocal.
  const Tensor width = values.new_full({1}, high).sub_(low);
  const Tensor bin = values.sub(low).mul_(bins).div_(width).clamp_max_(bins - 1);
  // One more bin takes NaN and what is out of range. Counting in integers is exact in any sequence.
  bin.masked_fill_(values.clamp(low, high).ne(values), bins);
  return bin.to(at::kLong).bincount({}, bins + 1).narrow(0, 0, bins).to(input.scalar_type());
}

}  // namespace samestep::stand_ins
