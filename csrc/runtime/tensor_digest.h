// The forms of digest() that the ops and traces need.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/determinism/digest.h>

namespace samestep {

/// Whether the tensor is strided and holds its own data.
bool is_dense(const at::Tensor& tensor);

/// The digest as an int64 scalar on the tensor's device, from ATen's integer ops alone.
at::Tensor digest_on_device(const at::Tensor& tensor);

/// Takes any tensor: sparse ones by their parts, and those without data by their shape.
uint64_t digest_any(const at::Tensor& tensor);

/// Like digest_any(), but reads a transposed tensor as it lies in memory, which spares a copy.
uint64_t digest_as_stored(const at::Tensor& tensor);

/// The tensor's bytes in row-major order, as a flat uint8 tensor on its device.
at::Tensor bytes_of(const at::Tensor& tensor);

/// "float32", "int64", ...
std::string dtype_name(at::ScalarType dtype);

/// "float32[2,3]"
std::string describe(const at::Tensor& tensor);

}  // namespace samestep
