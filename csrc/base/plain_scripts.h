// Keeps TorchScript from changing a function's kernels once it has been called a few times.
#pragma once

#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <thread>

#include "base/lifetime.h"

namespace samestep {

/// While one lives, TorchScript does not optimize graphs on the thread that made it. An optimized
/// graph rounds differently, so the bits would depend on how many calls this process has already
/// made. Their lifetimes may overlap in any way.
class PlainScripts : NotCopyable {
 public:
  PlainScripts() {
    if (living_++ == 0) {
      before_ = torch::jit::getGraphExecutorOptimize();
    }
    torch::jit::setGraphExecutorOptimize(false);
  }

  ~PlainScripts() {
    // The switch belongs to a thread, so another thread cannot put it back.
    if (thread_ == std::this_thread::get_id() && --living_ == 0) {
      torch::jit::setGraphExecutorOptimize(before_);
    }
  }

 private:
  /// How many live on this thread, and the thread's switch from before the first of them.
  static inline thread_local int living_ = 0;
  static inline thread_local bool before_ = true;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace samestep
