// Tells when a parameter's gradient is complete, while the backward pass is still running.
//
// Autograd normally reaches each parameter once. But a node that the user has written may run a
// backward pass of its own, as reentrant checkpointing does, and a hook may change a gradient
// afterwards. So the first pass is only observed, and so is the first with each new kind of such
// node. If a gradient changes in a way that the graph did not announce, no arrival is reported ever
// again.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <mutex>
#include <set>
#include <unordered_map>

#include "base/lifetime.h"

namespace samestep {

/// Maps each parameter to its number.
using ParameterNumbers = std::unordered_map<const c10::TensorImpl*, size_t>;

/// Identifies a tensor's gradient as it is now, so that a later change of it can be noticed.
using GradientMark = std::pair<const void*, int64_t>;
GradientMark mark_of(const at::Tensor& tensor);

/// Follows one backward pass at a time, from expect() to end().
class Arrivals : NotCopyable {
 public:
  /// What expect() has found in the graph.
  struct Graph {
    /// For each parameter, whether the pass will reach it. It is empty if no arrival will be
    /// reported.
    std::vector<bool> expected;
    /// The other tensors that will get a gradient.
    std::vector<at::Tensor> outsiders;
  };

  /// Without `enabled`, no arrival is ever reported.
  explicit Arrivals(bool enabled) : trusted_(enabled) {}
  ~Arrivals() { remove_hooks(); }

  /// Prepares for the backward pass from `loss`. It may call `arrived` with the number of a
  /// parameter whose gradient is complete, from any of autograd's threads, but from one at a time.
  Graph expect(const at::Tensor& loss, const std::vector<at::Tensor>& parameters,
               const ParameterNumbers& numbers, std::function<void(size_t)> arrived);
  /// Call this after the pass. It does nothing if there was no expect().
  void end();
  /// Call this instead of end() after a pass that has failed.
  void remove_hooks();

  /// Tells that the gradient of a parameter has been taken between expect() and the pass.
  void taken(size_t parameter) { marks_[parameter] = {}; }

  /// The parameters of the last pass, in the sequence in which they arrived.
  const std::vector<size_t>& sequence() const { return sequence_; }
  /// Call this when the parameters' numbers change.
  void forget_sequence() { sequence_.clear(); }

 private:
  /// The hook of a parameter. `stream` is the one that was current in expect().
  void arrive(size_t parameter, c10::StreamId stream);

  bool trusted_;
  /// The kinds of user-written nodes that an observed pass has had, and those of the present pass.
  /// An empty name stands for everything else.
  std::set<std::string> known_kinds_;
  std::set<std::string> kinds_;
  std::mutex mutex_;
  /// Empty during a pass that is only observed.
  std::function<void(size_t)> arrived_;
  std::vector<at::Tensor> parameters_;
  /// Each gradient as it was left by its arrival, or before the pass.
  std::vector<GradientMark> marks_;
  std::vector<bool> seen_;
  std::vector<size_t> sequence_;
  /// Each function removes one hook.
  std::vector<std::function<void()>> hooks_;
};

}  // namespace samestep
