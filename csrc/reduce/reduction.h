// The course of one step of a GradientReducer, in C++ and in Python. The caller runs each
// micro-batch's forward and backward pass between enter() and leave().
#pragma once

#include <samestep/data/step.h>

#include "reduce/model_state.h"
#include "reduce/step_report.h"
#include "runtime/generators.h"

namespace samestep {

class Reduction {
 public:
  /// Starts a step, and clears the gradients. A tied parameter may be listed more than once. Throws
  /// std::invalid_argument if the step was sharded for another group.
  void begin(const Group& group, StepInfo step, const std::vector<at::Tensor>& parameters,
             const std::vector<at::Tensor>& buffers);
  /// Keys torch's generators for this rank's next micro-batch, and resets the buffers.
  void enter();
  /// Takes the gradients that the micro-batch left, unless its weight is 0.
  void leave(const at::Tensor& loss, double weight);
  /// Collective. Sets the gradients and returns the mean loss. If any rank has called abandon(), it
  /// undoes the step and throws std::runtime_error.
  at::Tensor finish(const Group& group);
  /// A rank whose micro-batch has failed calls this instead of finish(). It undoes the step. With
  /// a reason it is collective, and makes the other ranks' finish() throw.
  void abandon(const Group& group, const std::optional<std::string>& reason);

  int64_t bytes_sent() const { return gradients_.bytes_sent(); }

 private:
  /// Collective. Checks that the ranks are in the same step, and returns their reports as one.
  StepReport exchange_reports(const Group& group);
  void release();

  StepInfo step_;
  at::Device device_ = at::kCPU;
  Gradients gradients_;
  StepBuffers buffers_;
  std::optional<KeyedGenerators> generators_;
  size_t entered_ = 0;
  /// This rank's results. Their losses wait in `losses_`, on the device, until the step ends.
  std::vector<StepReport::Result> results_;
  std::vector<at::Tensor> losses_;
};

/// Whether the caller must run backward from a micro-batch's loss. Throws std::invalid_argument
/// unless the loss is one number, and its weight is finite and not negative.
bool needs_backward(const at::Tensor& loss, double weight);

}  // namespace samestep
