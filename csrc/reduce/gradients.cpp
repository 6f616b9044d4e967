#include "reduce/gradients.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "base/hash.h"
#include "reduce/model_state.h"
#include "runtime/tensor_digest.h"

namespace samestep {
namespace {

/// The strides in which a parameter's gradient is summed. They are the parameter's own, which
/// spares a channels-last gradient a copy, unless the parameter has gaps or overlaps in memory.
std::vector<int64_t> strides_of(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense()
             ? parameter.strides().vec()
             : at::empty_like(parameter, at::device(at::kMeta), at::MemoryFormat::Contiguous)
                   .strides()
                   .vec();
}

/// The gradient as a flat, dense, real tensor of `dtype`, laid out by strides_of(parameter). A
/// complex element becomes two real ones.
at::Tensor flatten(at::Tensor gradient, const at::Tensor& parameter, at::ScalarType dtype) {
  gradient = (gradient.layout() == at::kStrided ? gradient : gradient.to_dense())
                 .resolve_conj()
                 .resolve_neg();
  if (const auto strides = strides_of(parameter); gradient.strides() != strides) {
    gradient = gradient.new_empty_strided(gradient.sizes(), strides).copy_(gradient);
  }
  gradient = gradient.as_strided({gradient.numel()}, {1});
  return (gradient.is_complex() ? at::view_as_real(gradient).view({-1}) : gradient).to(dtype);
}

/// The inverse of flatten(): a dense tensor with the parameter's dtype and shape.
at::Tensor unflatten(at::Tensor flat, const at::Tensor& parameter) {
  if (parameter.is_complex()) {
    flat = at::view_as_complex(flat.clone().view({-1, 2}));
  }
  return flat.to(parameter.scalar_type()).as_strided(parameter.sizes(), strides_of(parameter));
}

}  // namespace

void Gradients::begin(const Group& group, int64_t slots, std::vector<at::Tensor> parameters) {
  parameters_ = std::move(parameters);
  make_buckets(group.size());
  for (Bucket& bucket : buckets_) {
    bucket.sum.begin(slots);
  }
  reached_.assign(parameters_.size(), Reach::None);
  left_ = slots_of(slots, group.size(), group.rank());
}

void Gradients::make_buckets(int64_t ranks) {
  uint64_t shapes = shapes_digest(parameters_);
  for (const at::Tensor& parameter : parameters_) {
    const std::vector<int64_t> strides = strides_of(parameter);
    shapes = absorb(shapes, hash_bytes(strides.data(), strides.size() * 8));
  }
  const bool moved = std::ranges::any_of(buckets_, [&](const Bucket& bucket) {
    return std::ranges::any_of(bucket.members, [&](size_t i) {
      return i >= parameters_.size() || parameters_[i].device() != bucket.options.device();
    });
  });
  if (std::exchange(shapes_, shapes) == shapes && !moved) {
    return;
  }
  const auto options_of = [&](size_t i) {
    const bool wide = c10::toRealValueType(parameters_[i].scalar_type()) == at::kDouble;
    return at::dtype(wide ? at::kDouble : at::kFloat).device(parameters_[i].device());
  };
  buckets_.clear();
  // Each parameter that is in no bucket yet starts one, and takes the later ones of its kind along.
  std::vector<bool> taken(parameters_.size());
  for (size_t first = 0; first < parameters_.size(); ++first) {
    const at::TensorOptions options = options_of(first);
    std::vector<size_t> members;
    std::vector<int64_t> lengths;
    for (size_t i = taken[first] ? taken.size() : first; i < taken.size(); ++i) {
      if (options_of(i).dtype() == options.dtype() && options_of(i).device() == options.device()) {
        taken[i] = true;
        members.push_back(i);
        lengths.push_back(parameters_[i].numel() * (parameters_[i].is_complex() ? 2 : 1));
      }
    }
    if (!members.empty()) {
      buckets_.push_back(
          {.options = options, .members = members, .sum = TreeSum(lengths, options, ranks)});
    }
  }
}

void Gradients::skip_to(int64_t slot) {
  for (; left_.begin < slot; ++left_.begin) {
    for (Bucket& bucket : buckets_) {
      bucket.sum.add(left_.begin, {}, 0);
    }
  }
}

// Keeps the CPU gradient with the highest address alive until the next micro-batch is added. If all
// gradients were freed at once, glibc would give their pages back to the kernel, and the next
// micro-batch would fault each in again. It gives back only what lies above the last block in use.
// The largest blocks are mapped apart from the heap, so keeping one of those would not help.
void Gradients::pin_heap() {
  constexpr size_t kAlwaysMapped = size_t{32} << 20;
  heap_pin_.reset();
  for (const at::Tensor& parameter : parameters_) {
    const at::Tensor& gradient = parameter.grad();
    if (is_dense(gradient) && gradient.is_cpu() && gradient.storage().nbytes() < kAlwaysMapped &&
        (!heap_pin_.defined() ||
         std::less()(heap_pin_.const_data_ptr(), gradient.const_data_ptr()))) {
      heap_pin_ = gradient;
    }
  }
}

void Gradients::add(int64_t slot, double weight) {
  skip_to(slot);
  for (Bucket& bucket : buckets_) {
    std::vector<at::Tensor> pieces;
    for (const size_t i : bucket.members) {
      const at::Tensor& gradient = parameters_[i].grad();
      pieces.emplace_back();
      if (gradient.defined()) {
        reached_[i] = std::max(reached_[i], gradient.is_sparse() ? Reach::Sparse : Reach::Dense);
        pieces.back() = flatten(gradient, parameters_[i], bucket.options.dtype().toScalarType());
      }
    }
    bucket.sum.add(slot, pieces, weight);
  }
  ++left_.begin;
  pin_heap();
}

void Gradients::finish(const Group& group, const std::vector<bool>& filled,
                       const std::vector<Reach>& reached, double total_weight) {
  skip_to(left_.end);
  for (Bucket& bucket : buckets_) {
    const std::vector<at::Tensor> pieces = bucket.sum.finish(group, filled, total_weight);
    for (size_t j = 0; j < pieces.size(); ++j) {
      if (const size_t i = bucket.members[j]; reached[i] != Reach::None) {
        const at::Tensor mean = unflatten(pieces[j], parameters_[i]);
        parameters_[i].mutable_grad() = reached[i] == Reach::Sparse ? mean.to_sparse(1) : mean;
      }
    }
  }
}

void Gradients::clear() const {
  for (const at::Tensor& parameter : parameters_) {
    parameter.mutable_grad().reset();
  }
}

bool Gradients::any_wide() const {
  return std::ranges::any_of(buckets_,
                             [](const auto& b) { return b.options.dtype() == at::kDouble; });
}

int64_t Gradients::bytes_sent() const {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets_) {
    bytes += bucket.sum.bytes_sent();
  }
  return bytes;
}

}  // namespace samestep
