// Hashes a tensor, so that two runs can be compared bit for bit without keeping their tensors.
#pragma once

#include <ATen/core/TensorBase.h>
#include <samestep/base/export.h>

#include <cstdint>

namespace samestep {

/// Returns a hash of a tensor's dtype, shape and bits. Strides and device make no difference. A
/// CUDA tensor is hashed on its device, and only the result is copied to the host. The hash is
/// not for cryptography.
///
/// Any thread may call this. Throws std::invalid_argument unless the tensor is dense and holds
/// data, so for an undefined, sparse, nested or meta tensor.
///
/// ```cpp
/// const torch::Tensor matrix = torch::rand({2, 3});
/// assert(samestep::digest(matrix.t()) == samestep::digest(matrix.t().contiguous()));
/// assert(samestep::digest(matrix) != samestep::digest(matrix.flatten()));
/// ```
SAMESTEP_API uint64_t digest(const at::TensorBase& tensor);

}  // namespace samestep
