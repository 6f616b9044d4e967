// Keeps TorchScript from changing a function's kernels once it has been called a few times.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <thread>

#include "base/lifetime.h"

namespace samestep {

/// While one lives, TorchScript does not optimize graphs on the thread that made it, nor in
/// the backward passes which that thread starts. An optimized
/// graph rounds differently, so the bits would depend on how many calls this process has already
/// made. Their lifetimes may overlap in any way.
class PlainScripts : NotCopyable {
 public:
  PlainScripts() {
    if (living_++ == 0) {
      before_ = torch::jit::getGraphExecutorOptimize();
      // A GPU's backward pass runs on another thread, and recomputes checkpointed functions there.
      // That thread inherits this one's callbacks, but not its switch.
      callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(enter_node, leave_node)
                                                 .scopes({at::RecordScope::BACKWARD_FUNCTION}));
    }
    torch::jit::setGraphExecutorOptimize(false);
  }

  ~PlainScripts() {
    // The switch belongs to a thread, so another thread cannot put it back.
    if (thread_ == std::this_thread::get_id() && --living_ == 0) {
      torch::jit::setGraphExecutorOptimize(before_);
      at::removeCallback(callback_);
    }
  }

 private:
  /// The context only tells that the switch was on.
  static std::unique_ptr<at::ObserverContext> enter_node(const at::RecordFunction& /*node*/) {
    struct WasOn final : at::ObserverContext {};
    const bool on = torch::jit::getGraphExecutorOptimize();
    torch::jit::setGraphExecutorOptimize(false);
    return on ? std::make_unique<WasOn>() : nullptr;
  }
  static void leave_node(const at::RecordFunction& /*node*/, at::ObserverContext* was_on) {
    torch::jit::setGraphExecutorOptimize(was_on != nullptr);
  }

  static inline thread_local at::CallbackHandle callback_ = at::INVALID_CALLBACK_HANDLE;
  /// How many live on this thread, and the thread's switch from before the first of them.
  static inline thread_local int living_ = 0;
  static inline thread_local bool before_ = true;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace samestep
