// Gradients as the flat, real tensors in which they are summed, and their way back.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>

namespace samestep {

/// The strides in which a parameter's gradient is summed. They are the parameter's own, which
/// spares a channels-last gradient a copy, unless the parameter has gaps or overlaps in memory.
std::vector<int64_t> strides_of(const at::Tensor& parameter);

/// The gradient as a dense, real tensor of `dtype`, laid out by strides_of(parameter). A complex
/// element becomes two real ones.
at::Tensor flatten(at::Tensor gradient, const at::Tensor& parameter, at::ScalarType dtype);

/// The inverse of flatten(): a dense tensor with the parameter's dtype and shape.
at::Tensor unflatten(at::Tensor flat, const at::Tensor& parameter);

/// The device and the dtype in which a parameter's gradient is summed.
at::TensorOptions sum_options(const at::Tensor& parameter);

/// The number of elements that flatten() gives.
int64_t flat_length(const at::Tensor& parameter);

/// The kind of gradient that a parameter has received. Where micro-batches differ, the later kind
/// in this list wins. A parameter that none has reached keeps no gradient, so optimizers skip it.
enum class Reach : uint8_t { None, Sparse, Dense };

/// What the leaves of one step have given each parameter.
class Reaches {
 public:
  /// Starts the leaf `slot`, which so far has reached none of so many parameters.
  void open(int64_t slot, size_t parameters) { by_slot_[slot].assign(parameters, Reach::None); }
  void note(int64_t slot, size_t parameter, const at::Tensor& gradient) {
    by_slot_.at(slot).at(parameter) = gradient.is_sparse() ? Reach::Sparse : Reach::Dense;
  }
  /// For each of so many parameters, what these slots together gave it.
  std::vector<Reach> of(const std::vector<int64_t>& slots, size_t parameters) const;

 private:
  std::map<int64_t, std::vector<Reach>> by_slot_;
};

/// The gradient that a parameter gets from its dense mean. It is undefined if none reached it.
at::Tensor gradient_of(const at::Tensor& mean, Reach reach);

}  // namespace samestep
