#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "base/error.h"
#include "base/hash.h"
#include "base/lists.h"
#include "base/tensor_digest.h"
#include "base/unobserved.h"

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
  x.mul_(static_cast<int64_t>(kMixFactors[0]));
  xorshift(27);
  x.mul_(static_cast<int64_t>(kMixFactors[1]));
  xorshift(31);
  return x;
}

/// absorb() on each element of `hash`.
at::Tensor absorb_each(const at::Tensor& hash, uint64_t value) {
  return mix_each(
      hash.bitwise_xor(static_cast<int64_t>(value)).add_(static_cast<int64_t>(kGolden)));
}

/// For each tensor, sum_words() of its bytes, as int64 on the device that all of them are on. The
/// tensors are joined into chunks, so the number of kernels follows their size, not their number.
at::Tensor sums_of_words(c10::ArrayRef<at::Tensor> tensors) {
  constexpr int64_t kChunkWords = int64_t{1} << 22;  // Limits the size of the temporary tensors.
  const auto options = at::dtype(at::kLong).device(tensors[0].device());
  const at::Tensor padding = at::zeros({8}, options.dtype(at::kByte));
  // In the words of all tensors, each padded to a whole word, tensor i is at edges[i].
  std::vector<int64_t> edges{0};
  for (const at::Tensor& tensor : tensors) {
    edges.push_back(edges.back() + static_cast<int64_t>((tensor.nbytes() + 7) / 8));
  }
  const at::Tensor bounds = at::tensor(edges).to(options, /*non_blocking=*/true);
  const at::Tensor totals = at::zeros({std::ssize(edges)}, options);
  std::vector<at::Tensor> pieces;
  int64_t start = 0;
  // Adds to totals[i] the terms of the chunk that lie before edges[i]. Sums of integers wrap around
  // alike in any sequence, so the difference of two totals is a tensor's sum.
  const auto end_chunk = [&](int64_t end) {
    const at::Tensor words = at::cat(std::exchange(pieces, {})).view(at::kLong);
    const at::Tensor numbers = at::arange(start + 1, end + 1, options);
    const at::Tensor owners = at::searchsorted(bounds, numbers).sub_(1);
    words.add_(numbers.sub_(bounds.index_select(0, owners)), static_cast<int64_t>(kGolden));
    const at::Tensor before = bounds.sub(start).clamp_(0, end - start);
    const at::Tensor running = mix_each(words).cumsum(0);
    totals.add_(running.index_select(0, before.sub(1).clamp_min_(0)).mul_(before.gt(0)));
    start = end;
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor bytes = bytes_of(tensors[i]);
    for (int64_t word = edges[i]; word < edges[i + 1];) {
      const int64_t end = std::min(edges[i + 1], start + kChunkWords);
      pieces.push_back(bytes.slice(0, 8 * (word - edges[i]), 8 * (end - edges[i])));
      if (const int64_t odd = pieces.back().numel() % 8; odd != 0) {
        pieces.push_back(padding.slice(0, odd));
      }
      word = end;
      if (end == start + kChunkWords || end == edges.back()) {
        end_chunk(end);
      }
    }
  }
  return totals.diff();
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
  const bool known =
      !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  return dtype_name(tensor.scalar_type()) + "[" + (known ? joined(tensor.sizes(), ",") : "") + "]";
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
  return absorb_each(absorb_each(sums_of_words({tensor})[0], tensor.nbytes()), form_of(tensor));
}

std::vector<uint64_t> digest_together(const std::vector<at::Tensor>& tensors) {
  std::ranges::for_each(tensors, require_dense);
  const Unobserved unobserved;
  std::vector<uint64_t> digests(tensors.size());
  if (!tensors.empty()) {
    // This copy is the one wait for the device.
    at::from_blob(digests.data(), {std::ssize(digests)}, at::kLong).copy_(sums_of_words(tensors));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    digests[i] = absorb(absorb(digests[i], tensors[i].nbytes()), form_of(tensors[i]));
  }
  return digests;
}

uint64_t digest(const at::TensorBase& tensor) {
  const at::Tensor whole(tensor);
  require_dense(whole);
  if (!whole.is_cpu()) {
    return digest_together({whole})[0];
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

std::vector<uint64_t> digest_each(const std::vector<at::Tensor>& tensors) {
  std::vector<uint64_t> digests(tensors.size());
  std::unordered_map<at::Device, std::vector<size_t>> on_devices;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_dense(tensors[i]) && !tensors[i].is_cpu()) {
      on_devices[tensors[i].device()].push_back(i);
    } else {
      digests[i] = digest_any(tensors[i]);
    }
  }
  for (const auto& [device, places] : on_devices) {
    const auto together = transformed(places, [&](size_t i) { return tensors[i]; });
    for (size_t next = 0; const uint64_t one : digest_together(together)) {
      digests[places[next++]] = one;
    }
  }
  return digests;
}

uint64_t digest_all(uint64_t hash, const std::vector<at::Tensor>& tensors) {
  const std::vector<uint64_t> digests = digest_each(tensors);
  return std::accumulate(digests.begin(), digests.end(), hash, absorb);
}

uint64_t digest_row(uint64_t running, std::string_view text, at::ArrayRef<at::Tensor> tensors) {
  running = absorb(running, hash_text(text));
  for (const at::Tensor& tensor : tensors) {
    running = absorb(running, digest_any(tensor));
  }
  return running;
}

bool fills_host_memory(const at::Tensor& tensor) {
  return is_dense(tensor) && is_plain_cpu(tensor) && tensor.is_non_overlapping_and_dense();
}

uint64_t digest_from(uint64_t hash, const at::Tensor& tensor) {
  return absorb(hash, form_of(tensor));
}

uint64_t digest_as_stored(const at::Tensor& tensor) {
  return fills_host_memory(tensor)
             ? digest_from(hash_bytes(tensor.const_data_ptr(), tensor.nbytes()), tensor)
             : digest_any(tensor);
}

}  // namespace samestep
