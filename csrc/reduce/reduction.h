// The course of one step of a GradientReducer, in C++ and in Python. The caller runs each
// micro-batch's forward and backward pass between enter() and leave().
#pragma once

#include <samestep/data/step.h>

#include "reduce/model_state.h"
#include "reduce/step_report.h"
#include "runtime/generators.h"

namespace samestep {

/// A step is begin(), then enter() and leave() for each of this rank's micro-batches, and last
/// finish() or abandon(). The object is kept from step to step, so that its memory is used again.
class Reduction {
 public:
  /// Starts a step, and clears the gradients. A tied parameter may be listed more than once. Throws
  /// std::invalid_argument if the step was sharded for another group.
  void begin(const Group& group, StepInfo step, const std::vector<at::Tensor>& parameters,
             const std::vector<at::Tensor>& buffers);
  /// Keys torch's generators for this rank's next micro-batch, and resets the buffers.
  void enter();
  /// Ends the micro-batch: restores the generators, and moves its gradients from the parameters
  /// into the sum. A micro-batch of weight 0 adds nothing.
  void leave(const at::Tensor& loss, double weight);
  /// Collective. Sets the gradients and returns the weighted mean loss. If all weights are 0, it
  /// sets none and returns 0. It undoes the step and throws std::runtime_error if another rank has
  /// called abandon(), or std::invalid_argument if the ranks differ in their step or model.
  at::Tensor finish(const Group& group);
  /// A rank whose micro-batch has failed calls this instead of finish(). It undoes the step. With
  /// a reason it is collective, and makes the other ranks' finish() throw.
  void abandon(const Group& group, const std::optional<std::string>& reason);

  /// The gradient bytes that this rank sent in the last step.
  int64_t bytes_sent() const { return gradients_.bytes_sent(); }

 private:
  /// Collective. Checks that the ranks are in the same step, and returns their reports as one.
  StepReport exchange_reports(const Group& group);
  /// Restores the generators, and lets go of the model's tensors and the step's results.
  void release();

  StepInfo step_;
  /// The device of the first parameter that is not on the CPU, or else the CPU.
  at::Device device_ = at::kCPU;
  Gradients gradients_;
  StepBuffers buffers_;
  std::optional<KeyedGenerators> generators_;
  /// How many of this rank's micro-batches have been entered.
  size_t entered_ = 0;
  /// This rank's results. Their losses wait in `losses_`, on the device, until the step ends.
  std::vector<StepReport::Result> results_;
  std::vector<at::Tensor> losses_;
};

/// Whether the caller must do a backward pass from a micro-batch's loss. Throws
/// std::invalid_argument unless the loss is one floating-point number and its weight is from
/// 0 to 2^64.
bool needs_backward(const at::Tensor& loss, double weight);

}  // namespace samestep
