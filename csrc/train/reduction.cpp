#include "train/reduction.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <sstream>
#include <unordered_set>

#include "determinism/digests.h"
#include "determinism/recorder.h"
#include "determinism/unobserved.h"
#include "determinism/update_detector.h"
#include "distributed/agreement.h"
#include "order/error.h"
#include "order/key.h"

namespace samestep {
namespace {

std::vector<at::Tensor> distinct(const std::vector<at::Tensor>& tensors) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::vector<at::Tensor> out;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      out.push_back(tensor);
    }
  }
  return out;
}

/// Expanded and sparse tensors are constants, such as position numbers and adjacency matrices.
std::vector<at::Tensor> writable(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> out = distinct(tensors);
  std::erase_if(out, [](const at::Tensor& tensor) {
    return tensor.layout() != at::kStrided ||
           at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
  });
  return out;
}

uint64_t layout_of(const std::vector<at::Tensor>& tensors) {
  uint64_t hash = 0;
  for (const at::Tensor& tensor : tensors) {
    hash = absorb(hash, static_cast<uint64_t>(tensor.scalar_type()));
    hash = absorb(hash, hash_bytes(tensor.sizes().data(), tensor.sizes().size() * 8));
  }
  return hash;
}

std::vector<at::Tensor> cloned(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> copies(tensors.size());
  std::ranges::transform(tensors, copies.begin(), [](const at::Tensor& t) { return t.clone(); });
  return copies;
}

void restore(const std::vector<at::Tensor>& tensors, const std::vector<at::Tensor>& copies) {
  for (size_t i = 0; i < copies.size(); ++i) {
    // Quantization's observers resize their buffers.
    if (tensors[i].sizes() != copies[i].sizes()) {
      tensors[i].resize_(copies[i].sizes());
    }
    tensors[i].copy_(copies[i]);
  }
}

/// A gradient is summed as its parameter lies in memory, which spares channels-last ones a copy.
std::vector<int64_t> strides_of(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense()
             ? parameter.strides().vec()
             : at::empty_like(parameter, at::device(at::kMeta), at::MemoryFormat::Contiguous)
                   .strides()
                   .vec();
}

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

at::Tensor unflatten(at::Tensor flat, const at::Tensor& parameter) {
  if (parameter.is_complex()) {
    flat = at::view_as_complex(flat.clone().view({-1, 2}));
  }
  return flat.to(parameter.scalar_type()).as_strided(parameter.sizes(), strides_of(parameter));
}

double tree_sum(const std::vector<double>& values) {
  Tree<double> tree(std::ssize(values));
  for (int64_t slot = 0; slot < std::ssize(values); ++slot) {
    tree.add({.begin = slot, .end = slot + 1}, values[static_cast<size_t>(slot)], std::plus<>());
  }
  return tree.nodes().at(0).value;
}

}  // namespace

void check_micro_batch(const at::Tensor& loss, double weight) {
  if (!loss.defined() || loss.numel() != 1 || !loss.is_floating_point()) {
    fail(
        "backward: the function must return its mean loss as one number; got {}. Return "
        "loss.mean().",
        loss.defined() ? describe(loss) : "an undefined tensor");
  }
  require(weight >= 0 && weight <= 0x1p64,
          "backward: a weight must be from 0 to 2^64; got {}. Return a count of samples or tokens.",
          weight);
}

Reduction::Reduction(const Peers& peers, const std::vector<at::Tensor>& parameters,
                     const std::vector<at::Tensor>& buffers) {
  std::vector<at::Tensor> all = parameters;
  all.insert(all.end(), buffers.begin(), buffers.end());
  all = writable(all);
  agree(peers, "GradientReducer", Record().add("the model's shapes", hex(layout_of(all))),
        "Build the same model on every rank.");
  peers.broadcast(all, 0);
}

void Reduction::begin(const Peers& peers, StepInfo step, const std::vector<at::Tensor>& parameters,
                      const std::vector<at::Tensor>& buffers) {
  require(step.ranks == peers.size && step.rank == peers.rank,
          "backward: the step must be sharded for the reducer's group; got rank {} of {}, and the "
          "group's is {} of {}. Prepare the loader on that group.",
          step.rank, step.ranks, peers.rank, peers.size);
  const Unobserved unobserved;
  release();
  step_ = std::move(step);
  device_ = at::kCPU;
  for (const at::Tensor& parameter : distinct(parameters)) {
    parameter.mutable_grad().reset();
    device_ = device_.is_cpu() ? parameter.device() : device_;
    if (parameter.requires_grad()) {
      parameters_.push_back(parameter);
    }
    if (recorder::active()) {
      note_parameter(parameter);
    }
  }
  make_buckets(peers.size);
  for (Bucket& bucket : buckets_) {
    bucket.sum.begin(step_.slots);
  }
  buffers_ = writable(buffers);
  initial_buffers_ = cloned(buffers_);
  reached_.assign(parameters_.size(), '0');
  next_slot_ = run_of(step_.slots, step_.ranks, step_.rank).begin;
}

void Reduction::make_buckets(int64_t ranks) {
  uint64_t layout = layout_of(parameters_);
  for (const at::Tensor& parameter : parameters_) {
    const std::vector<int64_t> strides = strides_of(parameter);
    layout = absorb(layout, hash_bytes(strides.data(), strides.size() * 8));
  }
  const bool moved = std::ranges::any_of(buckets_, [&](const Bucket& bucket) {
    return std::ranges::any_of(bucket.members, [&](size_t i) {
      return i >= parameters_.size() || parameters_[i].device() != bucket.options.device();
    });
  });
  if (std::exchange(layout_, layout) == layout && !moved) {
    return;
  }
  const auto options_of = [&](size_t i) {
    const bool wide = c10::toRealValueType(parameters_[i].scalar_type()) == at::kDouble;
    return at::dtype(wide ? at::kDouble : at::kFloat).device(parameters_[i].device());
  };
  buckets_.clear();
  std::vector<bool> placed(parameters_.size());
  for (size_t first = 0; first < parameters_.size(); ++first) {
    const at::TensorOptions options = options_of(first);
    std::vector<size_t> members;
    std::vector<int64_t> lengths;
    for (size_t i = placed[first] ? placed.size() : first; i < placed.size(); ++i) {
      if (options_of(i).dtype() == options.dtype() && options_of(i).device() == options.device()) {
        placed[i] = true;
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

void Reduction::skip_to(int64_t slot) {
  for (; next_slot_ < slot; ++next_slot_) {
    for (Bucket& bucket : buckets_) {
      bucket.sum.add(next_slot_, {}, 0);
    }
  }
}

// Freeing all gradients at once makes glibc give their pages back, and the next micro-batch would
// fault each one in again. It gives back only what lies above the last block in use.
void Reduction::pin_heap() {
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

void Reduction::enter() {
  const Unobserved unobserved;
  if (entered_ > 0) {
    restore(buffers_, initial_buffers_);
  }
  generators_.emplace(device_, step_.micro_batches.at(entered_++).key);
}

void Reduction::leave(const at::Tensor& loss, double weight) {
  const Unobserved unobserved;
  generators_.reset();
  const int64_t slot = step_.micro_batches.at(entered_ - 1).slot;
  if (slot == 0) {
    kept_buffers_ = cloned(buffers_);
  }
  if (weight > 0) {
    skip_to(slot);
    for (Bucket& bucket : buckets_) {
      std::vector<at::Tensor> pieces;
      for (const size_t i : bucket.members) {
        const at::Tensor& gradient = parameters_[i].grad();
        pieces.emplace_back();
        if (gradient.defined()) {
          reached_[i] = std::max(reached_[i], gradient.is_sparse() ? '1' : '2');
          pieces.back() = flatten(gradient, parameters_[i], bucket.options.dtype().toScalarType());
        }
      }
      bucket.sum.add(slot, pieces, weight);
    }
    ++next_slot_;
    pin_heap();
    weights_.emplace_back(slot, weight);
    losses_.push_back(loss.detach().reshape({}).to(device_, at::kDouble, false, /*copy=*/true));
  }
  for (const at::Tensor& parameter : parameters_) {
    parameter.mutable_grad().reset();
  }
}

std::vector<Record> Reduction::exchange_headers(const Peers& peers,
                                                const std::string& failure) const {
  std::string results;
  // One copy to the host for all losses.
  const at::Tensor losses = losses_.empty() ? at::Tensor() : at::stack(losses_).cpu();
  for (size_t i = 0; i < weights_.size(); ++i) {
    results += text("{} {} {} ", weights_[i].first, std::bit_cast<uint64_t>(weights_[i].second),
                    std::bit_cast<uint64_t>(losses.const_data_ptr<double>()[i]));
  }
  Record fields;
  fields.add("the position", text("(epoch {}, position {})", step_.epoch, step_.position));
  fields.add("the number of micro-batches", step_.slots);
  fields.add("the trainable parameters' shapes", hex(layout_));
  fields.add("the buffers' shapes", hex(layout_of(initial_buffers_)));
  fields.add("_failure", failure).add("_reached", reached_).add("_results", results);
  std::string resized;
  for (size_t i = 0; i < kept_buffers_.size(); ++i) {
    if (kept_buffers_[i].sizes() != initial_buffers_[i].sizes()) {
      resized += text("{} {} ", i, kept_buffers_[i].dim());
      for (const int64_t size : kept_buffers_[i].sizes()) {
        resized += text("{} ", size);
      }
    }
  }
  fields.add("_resized", resized);
  return agree(peers, "backward", std::move(fields),
               "Take the same steps, with the same model, on every rank.");
}

at::Tensor Reduction::finish(const Peers& peers) {
  const Unobserved unobserved;
  const auto slots = static_cast<size_t>(step_.slots);
  std::vector<bool> filled(slots);
  std::vector<double> weights(slots);
  std::vector<double> losses(slots);
  try {
    skip_to(run_of(step_.slots, step_.ranks, step_.rank).end);
    const std::vector<Record> headers = exchange_headers(peers, "");
    for (size_t rank = 0; rank < headers.size(); ++rank) {
      require<std::runtime_error>(headers[rank].get("_failure").empty(),
                                  "backward: rank {} failed: {}", rank,
                                  headers[rank].get("_failure"));
      std::ranges::transform(reached_, headers[rank].get("_reached"), reached_.begin(),
                             std::ranges::max);
      std::istringstream results(headers[rank].get("_results"));
      for (uint64_t slot = 0, weight = 0, loss = 0; results >> slot >> weight >> loss;) {
        filled.at(slot) = true;
        weights[slot] = std::bit_cast<double>(weight);
        losses[slot] = weights[slot] * std::bit_cast<double>(loss);
      }
    }
    if (tree_sum(weights) > 0) {
      set_gradients(peers, filled, tree_sum(weights));
    }
    share_buffers(peers, headers[0].get("_resized"));
  } catch (...) {
    abandon(nullptr, "");
    throw;
  }
  release();
  if (recorder::wants_ops()) {
    recorder::op(Record().add("kind", "collective").add("name", "samestep::GradientReducer"));
  }
  const bool wide = std::ranges::any_of(
      buckets_, [](const Bucket& bucket) { return bucket.options.dtype() == at::kDouble; });
  const double total = tree_sum(weights);
  return at::full({}, total > 0 ? tree_sum(losses) / total : 0.0,
                  at::dtype(wide ? at::kDouble : at::kFloat).device(device_));
}

void Reduction::set_gradients(const Peers& peers, const std::vector<bool>& filled,
                              double total_weight) {
  for (Bucket& bucket : buckets_) {
    const std::vector<at::Tensor> pieces = bucket.sum.finish(peers, filled, total_weight);
    for (size_t j = 0; j < pieces.size(); ++j) {
      const size_t i = bucket.members[j];
      if (reached_[i] != '0') {
        const at::Tensor gradient = unflatten(pieces[j], parameters_[i]);
        parameters_[i].mutable_grad() = reached_[i] == '1' ? gradient.to_sparse(1) : gradient;
      }
    }
  }
}

void Reduction::share_buffers(const Peers& peers, const std::string& resized) {
  restore(buffers_, kept_buffers_.empty() ? initial_buffers_ : kept_buffers_);
  std::istringstream shapes(resized);
  for (size_t i = 0, dimensions = 0; shapes >> i >> dimensions;) {
    std::vector<int64_t> sizes(dimensions);
    for (int64_t& size : sizes) {
      shapes >> size;
    }
    buffers_.at(i).resize_(sizes);
  }
  peers.broadcast(buffers_, 0);
}

void Reduction::abandon(const Peers* peers, const std::string& reason) {
  const Unobserved unobserved;
  generators_.reset();
  restore(buffers_, initial_buffers_);
  for (const at::Tensor& parameter : parameters_) {
    parameter.mutable_grad().reset();
  }
  try {
    if (peers != nullptr) {
      exchange_headers(*peers, reason.empty() ? "an exception" : reason.substr(0, 500));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller's own error matters
                                     // more.
  }
  release();
}

void Reduction::release() {
  generators_.reset();
  for (auto* tensors : {&parameters_, &buffers_, &initial_buffers_, &kept_buffers_, &losses_}) {
    tensors->clear();
  }
  weights_.clear();
  entered_ = 0;
}

int64_t Reduction::bytes_sent() const {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets_) {
    bytes += bucket.sum.bytes_sent();
  }
  return bytes;
}

}  // namespace samestep
