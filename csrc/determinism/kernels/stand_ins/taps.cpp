#include "determinism/kernels/stand_ins/taps.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_bag.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

namespace samestep::stand_ins {
namespace {

/// collect() along the dimension `dim` of a contiguous tensor.
Tensor collect_along(const Tensor& grad, int64_t dim, const Axis& axis) {
  auto [starts, picks, weights] = lists_by_input(axis);
  starts.pop_back();
  const auto upload = [&](const auto& values, at::ScalarType dtype) {
    return at::tensor(c10::ArrayRef(values)).to(grad.device(), dtype, /*non_blocking=*/true);
  };
  const Tensor on_picks = upload(picks, at::kLong);
  const Tensor on_starts = upload(starts, at::kLong);
  const Tensor on_weights = upload(weights, grad.scalar_type());

  const int64_t outputs = grad.size(dim);
  const int64_t outer = c10::multiply_integers(grad.sizes().slice(0, static_cast<size_t>(dim)));
  const int64_t inner = grad.numel() / (outer * outputs);
  std::vector<int64_t> shape = grad.sizes().vec();
  shape[static_cast<size_t>(dim)] = axis.inputs;
  if (inner >= 16) {
    // The rows are long enough as they lie, so the taps are repeated for each outer index.
    const Tensor block = at::arange(outer, on_picks.options()).unsqueeze(1);
    return weighted_rows(grad.view({-1, inner}), on_picks.add(block, outputs).flatten(),
                         on_starts.add(block, std::ssize(picks)).flatten(),
                         on_weights.repeat(outer))
        .view(shape);
  }
  const Tensor rows = transposed(grad.view({outer, outputs * inner})).view({outputs, -1});
  const Tensor sums = weighted_rows(rows, on_picks, on_starts, on_weights);
  return transposed(sums.view({-1, outer})).view(shape);
}

}  // namespace

TapLists lists_by_input(const Axis& axis) {
  // This is a counting sort of the taps by their inputs.
  std::vector<int64_t> starts(static_cast<size_t>(axis.inputs) + 1);
  for (const Tap& tap : axis.taps) {
    ++starts[static_cast<size_t>(tap.input)];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int64_t> picks(axis.taps.size());
  std::vector<double> weights(axis.taps.size());
  for (size_t i = axis.taps.size(); i-- > 0;) {
    const auto place = static_cast<size_t>(--starts[static_cast<size_t>(axis.taps[i].input)]);
    picks[place] = axis.taps[i].output;
    weights[place] = axis.taps[i].weight;
  }
  return {.starts = std::move(starts), .picks = std::move(picks), .weights = std::move(weights)};
}

Tensor starts_of(const Tensor& sorted, int64_t count) {
  return at::searchsorted(sorted, at::arange(count, sorted.options()));
}

Tensor weighted_rows(const Tensor& rows, const Tensor& picks, const Tensor& starts,
                     const Tensor& weights) {
  return std::get<0>(at::embedding_bag(rows.detach(), picks, starts, /*scale_grad_by_freq=*/false,
                                       /*mode=*/0, /*sparse=*/false, weights.detach()));
}

Tensor collect(const Tensor& grad, std::vector<Axis> axes) {
  const int64_t first = grad.dim() - std::ssize(axes);
  if (grad.numel() == 0) {
    std::vector<int64_t> shape = grad.sizes().vec();
    std::ranges::transform(axes, shape.begin() + first, &Axis::inputs);
    return at::zeros(shape, grad.options());
  }
  // A channels-last tensor is taken as it lies in memory, and its gradient is then one too.
  const bool last = first == 2 && grad.suggest_memory_format() != at::MemoryFormat::Contiguous;
  Tensor sums = widened(last ? grad.movedim(1, -1) : grad).contiguous();
  // The last axis costs most, so it takes its turn when the tensor is smallest.
  const bool grows = axes.back().inputs >= grad.size(-1);
  for (int64_t turn = 0; turn < std::ssize(axes); ++turn) {
    const int64_t i = grows ? std::ssize(axes) - 1 - turn : turn;
    sums = collect_along(sums, first + i - (last ? 1 : 0), axes[static_cast<size_t>(i)]);
  }
  return (last ? sums.movedim(-1, 1) : sums).to(grad.scalar_type());
}

}  // namespace samestep::stand_ins
