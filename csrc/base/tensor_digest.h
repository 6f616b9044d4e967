// Reads tensors as bytes, and gives the variants of digest() that ops and traces need.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/base/digest.h>

namespace samestep {

/// Whether the tensor is strided and holds its own data.
bool is_dense(const at::Tensor& tensor);

/// The value of digest() as an int64 scalar on the tensor's device. It is computed there
/// with ATen's integer ops, so the tensor is not copied to the host. Throws
/// std::invalid_argument unless is_dense(tensor).
at::Tensor digest_on_device(const at::Tensor& tensor);

/// The digest() of each of these dense tensors, which are on one device. They are computed there
/// together, with one wait for the device.
std::vector<uint64_t> digest_together(const std::vector<at::Tensor>& tensors);

/// digest() for any tensor, since a trace cannot refuse one. A sparse or nested tensor is digested
/// by its parts, one without readable data by its dtype and shape, and an undefined one is 0.
uint64_t digest_any(const at::Tensor& tensor);

/// digest_any() of each tensor, with one wait for each device rather than for each tensor.
std::vector<uint64_t> digest_each(const std::vector<at::Tensor>& tensors);

/// Folds digest_each() of the tensors into `hash`.
uint64_t digest_all(uint64_t hash, const std::vector<at::Tensor>& tensors);

/// Continues a stream's running digest over one row, which consists of a text and tensors.
uint64_t digest_row(uint64_t running, std::string_view text, at::ArrayRef<at::Tensor> tensors);

/// Whether the tensor's values are exactly one stretch of the host's memory, in any sequence.
bool fills_host_memory(const at::Tensor& tensor);

/// The digest of a tensor whose bytes have this hash.
uint64_t digest_from(uint64_t hash, const at::Tensor& tensor);

/// Like digest_any(), but reads a permuted CPU tensor as it lies in memory, which spares a copy. So
/// equal tensors with different strides may get different digests.
uint64_t digest_as_stored(const at::Tensor& tensor);

/// The tensor's bytes in row-major order, as a flat uint8 tensor on its device. It may share
/// the tensor's memory.
at::Tensor bytes_of(const at::Tensor& tensor);

/// The dtype's name as Python spells it, such as "float32".
std::string dtype_name(at::ScalarType dtype);

/// The dtype and shape, such as "float32[2,3]". Nested and symbolic shapes are left empty.
std::string describe(const at::Tensor& tensor);

}  // namespace samestep
