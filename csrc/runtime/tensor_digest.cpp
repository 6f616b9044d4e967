#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "base/error.h"
#include "base/hash.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"

namespace samestep {
namespace {

void require_dense(const at::Tensor& tensor) {
  if (!is_dense(tensor)) {
    fail(
        "digest: the tensor must be dense and hold data; got {}. "
        "Pass to_dense(), to_local() or its parts.",
        tensor.defined() ? tensor.toString() : "an undefined tensor");
  }
}

/// Whether the tensor's memory is on the host and holds its values as they are, with no
/// conjugation, negation or other conversion still to be applied.
bool is_plain_cpu(const at::Tensor& tensor) {
  return tensor.is_cpu() && !tensor.is_conj() && !tensor.is_neg() && !tensor.is_quantized() &&
         !tensor._is_zerotensor();
}

/// A hash of the dtype and shape, so that equal bytes in another form get another digest.
uint64_t form_of(const at::Tensor& tensor) {
  uint64_t hash = hash_text(dtype_name(tensor.scalar_type()));
  for (const int64_t size : tensor.sizes()) {
    hash = absorb(hash, static_cast<uint64_t>(size));
  }
  return hash;
}

/// mix() on each element, in place. A right shift of int64 copies the sign bit, so those copies are
/// masked off to match the unsigned shift.
at::Tensor mix_each(at::Tensor x) {
  const auto xorshift = [&](int bits) {
    x.bitwise_xor_(x.bitwise_right_shift(bits).bitwise_and_((int64_t{1} << (64 - bits)) - 1));
  };
  xorshift(30);
  x.mul_(static_cast<int64_t>(0xBF58476D1CE4E5B9));
  xorshift(27);
  x.mul_(static_cast<int64_t>(0x94D049BB133111EB));
  xorshift(31);
  return x;
}

/// absorb() on each element of `hash`.
at::Tensor absorb_each(const at::Tensor& hash, uint64_t value) {
  return mix_each(
      hash.bitwise_xor(static_cast<int64_t>(value)).add_(static_cast<int64_t>(kGolden)));
}

}  // namespace

bool is_dense(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_meta() && tensor.has_storage() &&
         (tensor.numel() == 0 || tensor._is_zerotensor() || tensor.storage().data() != nullptr) &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

std::string describe(const at::Tensor& tensor) {
  std::string out = dtype_name(tensor.scalar_type()) + "[";
  if (!tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    for (const int64_t size : tensor.sizes()) {
      out += (out.back() == '[' ? "" : ",") + std::to_string(size);
    }
  }
  return out + "]";
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  const Unobserved unobserved;
  at::Tensor plain = tensor.is_quantized() ? tensor.int_repr() : tensor.detach();
  plain = plain._is_zerotensor() ? at::zeros(plain.sizes(), plain.options())
                                 : plain.resolve_conj().resolve_neg();
  if (plain.numel() == 0) {
    return at::zeros({0}, plain.options().dtype(at::kByte));
  }
  // Some one-byte dtypes have no copy kernel, so view them as uint8 before contiguous() copies.
  if (!plain.is_contiguous() && plain.element_size() == 1) {
    plain = plain.view(at::kByte);
  }
  return plain.contiguous().as_strided({plain.numel()}, {1}).view(at::kByte);
}

at::Tensor digest_on_device(const at::Tensor& tensor) {
  require_dense(tensor);
  const Unobserved unobserved;
  constexpr int64_t kChunk = int64_t{1} << 26;  // Limits the size of the temporary tensors.
  const at::Tensor bytes = bytes_of(tensor);
  const auto options = bytes.options().dtype(at::kLong);
  at::Tensor sum = at::zeros({}, options);
  // This is sum_words() in tensor ops. Each chunk is copied into zeroed words, which aligns it and
  // pads its last word.
  for (int64_t start = 0; start < bytes.numel(); start += kChunk) {
    const int64_t size = std::min(kChunk, bytes.numel() - start);
    const at::Tensor words = at::zeros({(size + 7) / 8}, options);
    words.view(at::kByte).narrow(0, 0, size).copy_(bytes.narrow(0, start, size));
    const int64_t first = (start / 8) + 1;
    words.add_(
        at::arange(first, first + words.numel(), options).mul_(static_cast<int64_t>(kGolden)));
    sum.add_(mix_each(words).sum());
  }
  return absorb_each(absorb_each(sum, static_cast<uint64_t>(bytes.numel())), form_of(tensor));
}

uint64_t digest(const at::TensorBase& tensor) {
  const at::Tensor whole(tensor);
  require_dense(whole);
  if (!whole.is_cpu()) {
    const Unobserved unobserved;
    return static_cast<uint64_t>(digest_on_device(whole).item<int64_t>());
  }
  const at::Tensor bytes = is_plain_cpu(whole) && whole.is_contiguous() ? whole : bytes_of(whole);
  return absorb(hash_bytes(bytes.const_data_ptr(), bytes.nbytes()), form_of(whole));
}

uint64_t digest_any(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return 0;
  }
  if (is_dense(tensor)) {
    return digest(tensor);
  }
  const Unobserved unobserved;
  const uint64_t form = hash_text(describe(tensor));
  if (tensor.is_meta() || tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    return form;
  }
  if (tensor.is_sparse()) {
    return absorb(absorb(form, digest(tensor._indices())), digest(tensor._values()));
  }
  if (tensor.is_mkldnn()) {
    return digest(tensor.to_dense());
  }
  const bool has_values = tensor.is_nested() || tensor.layout() != at::kStrided;
  return has_values ? absorb(form, digest_any(tensor.values())) : form;
}

uint64_t digest_as_stored(const at::Tensor& tensor) {
  if (is_dense(tensor) && is_plain_cpu(tensor) && tensor.is_non_overlapping_and_dense()) {
    return absorb(hash_bytes(tensor.const_data_ptr(), tensor.nbytes()), form_of(tensor));
  }
  return digest_any(tensor);
}

}  // namespace samestep
