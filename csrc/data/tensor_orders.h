// Orders whose parameters come as tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/order/order.h>

#include "base/error.h"
#include "runtime/tensor_digest.h"

namespace samestep {

/// `tensor` is contiguous, on the CPU, and outlives the result.
template <typename Value>
std::span<const Value> span_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<Value>(), static_cast<size_t>(tensor.numel())};
}

inline std::shared_ptr<const Order> weighted_order_of(const at::Tensor& weights,
                                                      int64_t num_samples, bool replacement) {
  if (!weights.defined() || weights.dim() != 1 || weights.is_complex()) {
    fail(
        "WeightedSampler: weights must be a flat sequence of real numbers; got {}. Pass one for "
        "each sample.",
        weights.defined() ? describe(weights) : "an undefined tensor");
  }
  const at::Tensor plain = weights.detach().cpu().contiguous();
  if (plain.scalar_type() == at::kFloat) {
    return weighted_order(span_of<float>(plain), num_samples, replacement);
  }
  return weighted_order(span_of<double>(plain.to(at::kDouble)), num_samples, replacement);
}

}  // namespace samestep
