// Clips gradients by a norm whose bits depend on their values alone.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/base/export.h>

namespace samestep {

/// Scales the parameters' gradients in place so that their joint norm is at most `max_norm`, as
/// torch::nn::utils::clip_grad_norm_ does, and returns the norm that they had as a scalar.
///
/// The norm is summed in integers, so it does not depend on the sequence of the parameters, on
/// their strides, on the thread count or on how they are cut into pieces. It agrees with torch's to
/// rounding. Parameters without a gradient are skipped, and a tied one counts once. It does not
/// communicate.
///
/// `norm_type` is 1, 2 or infinity. A norm that is not finite spreads to the gradients as in torch,
/// or with `error_if_nonfinite` throws std::runtime_error and changes nothing. Throws
/// std::invalid_argument for another `norm_type`, a negative `max_norm` or a sharded gradient.
///
/// ```cpp
/// model->forward(torch::ones({4, 6})).sum().backward();
/// assert(samestep::clip_grad_norm_(model->parameters(), 0.5).item<double>() > 0.5);
/// ```
SAMESTEP_API at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                        double norm_type = 2, bool error_if_nonfinite = false);

}  // namespace samestep
