#include "reduce/model_state.h"

#include <ATen/MemoryOverlap.h>

#include <unordered_set>

#include "base/hash.h"
#include "distributed/agreement.h"

namespace samestep {
namespace {

/// The distinct tensors that can be copied into. Expanded and sparse ones are left out, and taken
/// to be constants such as position numbers and adjacency matrices.
std::vector<at::Tensor> writable(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> out = distinct(tensors);
  std::erase_if(out, [](const at::Tensor& tensor) {
    return tensor.layout() != at::kStrided ||
           at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
  });
  return out;
}

std::vector<at::Tensor> cloned(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> copies(tensors.size());
  std::ranges::transform(tensors, copies.begin(), [](const at::Tensor& t) { return t.clone(); });
  return copies;
}

/// Copies each of `copies` into its tensor, in place, so that the model sees the value.
void restore(const std::vector<at::Tensor>& tensors, const std::vector<at::Tensor>& copies) {
  for (size_t i = 0; i < copies.size(); ++i) {
    // A forward pass may have resized the buffer, as quantization's observers do.
    if (tensors[i].sizes() != copies[i].sizes()) {
      tensors[i].resize_(copies[i].sizes());
    }
    tensors[i].copy_(copies[i]);
  }
}

}  // namespace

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

uint64_t shapes_digest(const std::vector<at::Tensor>& tensors) {
  uint64_t hash = 0;
  for (const at::Tensor& tensor : tensors) {
    hash = absorb(hash, static_cast<uint64_t>(tensor.scalar_type()));
    hash = absorb(hash, hash_bytes(tensor.sizes().data(), tensor.sizes().size() * 8));
  }
  return hash;
}

void adopt_rank_0(const Group& group, std::vector<at::Tensor> parameters,
                  const std::vector<at::Tensor>& buffers) {
  parameters.insert(parameters.end(), buffers.begin(), buffers.end());
  const std::vector<at::Tensor> all = writable(parameters);
  agree(group, "GradientReducer", Record().add("the model's shapes", hex(shapes_digest(all))),
        "Build the same model on every rank.");
  broadcast_all(group, all, 0);
}

StepBuffers::StepBuffers(const std::vector<at::Tensor>& buffers)
    : buffers_(writable(buffers)), initial_(cloned(buffers_)), kept_(initial_) {}

void StepBuffers::reset() const {
  restore(buffers_, initial_);
}

void StepBuffers::keep() {
  kept_ = cloned(buffers_);
}

std::vector<int64_t> StepBuffers::kept_shapes() const {
  std::vector<int64_t> shapes;
  if (shapes_digest(kept_) != shapes_digest(initial_)) {
    for (const at::Tensor& kept : kept_) {
      shapes.push_back(kept.dim());
      shapes.insert(shapes.end(), kept.sizes().begin(), kept.sizes().end());
    }
  }
  return shapes;
}

void StepBuffers::share(const Group& group, const std::vector<int64_t>& shapes) const {
  restore(buffers_, kept_);
  for (size_t i = 0, at = 0; at < shapes.size(); ++i) {
    const auto sizes = at::IntArrayRef(shapes).slice(at + 1, static_cast<size_t>(shapes[at]));
    if (buffers_.at(i).sizes() != sizes) {
      buffers_[i].resize_(sizes);
    }
    at += sizes.size() + 1;
  }
  broadcast_all(group, buffers_, 0);
}

}  // namespace samestep
