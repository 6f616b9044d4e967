// Notices trainable tensors that no reducer covers. Such a tensor gets only the gradient of this
// rank's micro-batches, so the ranks drift apart if an optimizer steps it. Having a gradient is no
// fault by itself: a teacher or an input may have one that nobody uses.
#pragma once

#include "train/reduce/arrivals.h"

namespace samestep {

/// Follows one backward pass on several ranks, and remembers which outsiders got a gradient in it.
class OutsiderWatch {
 public:
  /// Call this before the pass. `in_graph` are the outsiders that its graph shows. `covered` tells
  /// the parameters of reducers.
  void begin(std::vector<at::Tensor> in_graph,
             const std::function<bool(const at::Tensor&)>& covered);
  /// Call this after the pass. With `fingerprints`, changed_outsider() can judge them later.
  void end(bool fingerprints);

 private:
  std::vector<std::pair<at::Tensor, GradientMark>> marks_;
};

/// Call this when an optimizer is about to step these tensors. Returns a refusal if one still has
/// the gradient that it got as an outsider.
std::optional<std::string> stepped_outsider(const std::vector<at::Tensor>& tensors);

/// The same for LibTorch's optimizers, which have no hooks. Call it before a step. It returns a
/// refusal if a tensor has changed since it got a gradient as an outsider.
std::optional<std::string> changed_outsider(const std::function<bool(const at::Tensor&)>& covered);

}  // namespace samestep
