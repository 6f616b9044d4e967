#pragma once

#include <ATen/core/TensorBase.h>
#include <samestep/export.h>

#include <cstdint>

namespace samestep {

/// A hash of a dense tensor's dtype, shape and bits. Strides and device make no difference. On CUDA
/// only the result is copied to the host.
SAMESTEP_API uint64_t digest(const at::TensorBase& tensor);

}  // namespace samestep
