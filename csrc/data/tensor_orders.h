// Makes orders from parameters that come as tensors. The orders themselves take spans, so that they
// can be built without torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/order/order.h>

#include "base/error.h"
#include "base/tensor_digest.h"

namespace samestep {

/// Returns a view of a tensor's elements. The tensor must be contiguous, be on the CPU, have the
/// dtype of `Value`, and outlive the result.
template <typename Value>
std::span<const Value> span_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<Value>(), static_cast<size_t>(tensor.numel())};
}

/// Calls weighted_order() with the weights in a flat tensor of any real dtype, on any device.
/// Throws std::invalid_argument for any other tensor.
inline std::shared_ptr<const Order> weighted_order_of(const at::Tensor& weights,
                                                      int64_t num_samples, bool replacement) {
  if (!weights.defined() || weights.dim() != 1 || weights.is_complex()) {
    fail(
        "WeightedSampler: weights must be a flat sequence of real numbers; got {}. "
        "Pass one for each sample.",
        weights.defined() ? describe(weights) : "an undefined tensor");
  }
  const at::Tensor plain = weights.detach().cpu().contiguous();
  // float32 weights give the same order without a conversion, which would make a copy of
  // twice their size.
  if (plain.scalar_type() == at::kFloat) {
    return weighted_order(span_of<float>(plain), num_samples, replacement);
  }
  return weighted_order(span_of<double>(plain.to(at::kDouble)), num_samples, replacement);
}

}  // namespace samestep
