#include "train/reduce/flat.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>

namespace samestep {

std::vector<int64_t> strides_of(const at::Tensor& parameter) {
  const bool dense = parameter.is_non_overlapping_and_dense();
  return (dense ? parameter : at::empty(parameter.sizes(), at::device(at::kMeta))).strides().vec();
}

at::Tensor flatten(at::Tensor gradient, const at::Tensor& parameter, at::ScalarType dtype) {
  // A small gradient is spared the ops below, which would take longer than adding it.
  if (gradient.numel() < (1 << 20) && gradient.layout() == at::kStrided &&
      gradient.scalar_type() == dtype && !gradient.is_neg() &&
      gradient.strides() == parameter.strides() && gradient.is_non_overlapping_and_dense()) {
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
  return (gradient.is_complex() ? at::view_as_real(gradient).view({-1}) : gradient)
      .to(dtype)
      .variable_data();
}

at::Tensor unflatten(at::Tensor flat, const at::Tensor& parameter) {
  if (parameter.is_complex()) {
    flat = at::view_as_complex(flat.clone().view({-1, 2}));
  }
  return flat.to(parameter.scalar_type()).as_strided(parameter.sizes(), strides_of(parameter));
}

at::TensorOptions sum_options(const at::Tensor& parameter) {
  const bool wide = c10::toRealValueType(parameter.scalar_type()) == at::kDouble;
  return at::dtype(wide ? at::kDouble : at::kFloat).device(parameter.device());
}

int64_t flat_length(const at::Tensor& parameter) {
  return parameter.numel() * (parameter.is_complex() ? 2 : 1);
}

std::vector<Reach> Reaches::of(const std::vector<int64_t>& slots, size_t parameters) const {
  std::vector<Reach> all(parameters, Reach::None);
  for (const int64_t slot : slots) {
    std::ranges::transform(all, by_slot_.at(slot), all.begin(), std::ranges::max);
  }
  return all;
}

at::Tensor gradient_of(const at::Tensor& mean, Reach reach) {
  if (reach == Reach::None) {
    return {};
  }
  return reach == Reach::Sparse ? mean.to_sparse(1) : mean;
}

}  // namespace samestep
