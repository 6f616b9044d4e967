// Gradients as the flat, real tensors in which they are summed, and their way back.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <map>

namespace samestep {

/// The strides in which a parameter's gradient is summed. They are the parameter's own, which
/// spares a channels-last gradient a copy, unless the parameter has gaps or overlaps in memory.
inline std::vector<int64_t> strides_of(const at::Tensor& parameter) {
  const bool dense = parameter.is_non_overlapping_and_dense();
  return (dense ? parameter : at::empty(parameter.sizes(), at::device(at::kMeta))).strides().vec();
}

/// The gradient as a dense, real tensor, laid out by strides_of(parameter). A complex
/// element becomes two real ones.
inline at::Tensor flatten(at::Tensor gradient, const at::Tensor& parameter) {
  // A small gradient is spared the ops below, which would take longer than adding it.
  if (gradient.numel() < (1 << 20) && gradient.layout() == at::kStrided && !gradient.is_complex() &&
      !gradient.is_neg() && gradient.strides() == parameter.strides() &&
      gradient.is_non_overlapping_and_dense()) {
    return gradient;
  }
  gradient = (gradient.layout() == at::kStrided ? gradient : gradient.to_dense())
                 .resolve_conj()
                 .resolve_neg();
  if (const auto strides = strides_of(parameter); gradient.strides() != strides) {
    gradient = gradient.new_empty_strided(gradient.sizes(), strides).copy_(gradient);
  }
  gradient = gradient.as_strided({gradient.numel()}, {1});
  // A view keeps its base alive, and TreeSum could not tell that from memory that the user shares.
  return (gradient.is_complex() ? at::view_as_real(gradient).view({-1}) : gradient).variable_data();
}

/// The inverse of flatten(): a dense tensor with the parameter's dtype and shape.
inline at::Tensor unflatten(at::Tensor flat, const at::Tensor& parameter) {
  if (parameter.is_complex()) {
    flat = at::view_as_complex(flat.clone().view({-1, 2}));
  }
  return flat.to(parameter.scalar_type()).as_strided(parameter.sizes(), strides_of(parameter));
}

/// The device and the dtype in which a parameter's gradient is summed.
inline at::TensorOptions sum_options(const at::Tensor& parameter) {
  const bool wide = c10::toRealValueType(parameter.scalar_type()) == at::kDouble;
  return at::dtype(wide ? at::kDouble : at::kFloat).device(parameter.device());
}

/// The number of elements that flatten() gives.
inline int64_t flat_length(const at::Tensor& parameter) {
  return parameter.numel() * (parameter.is_complex() ? 2 : 1);
}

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
  std::vector<Reach> of(const std::vector<int64_t>& slots, size_t parameters) const {
    std::vector<Reach> all(parameters, Reach::None);
    for (const int64_t slot : slots) {
      std::ranges::transform(all, by_slot_.at(slot), all.begin(), std::ranges::max);
    }
    return all;
  }

 private:
  std::map<int64_t, std::vector<Reach>> by_slot_;
};

/// The gradient that a parameter gets from its dense mean. It is undefined if none reached it.
inline at::Tensor gradient_of(const at::Tensor& mean, Reach reach) {
  if (reach == Reach::None) {
    return {};
  }
  return reach == Reach::Sparse ? mean.to_sparse(1) : mean;
}

}  // namespace samestep
