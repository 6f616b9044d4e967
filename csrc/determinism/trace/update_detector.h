// Finds the optimizer's steps for a C++ trace. LibTorch's optimizers have no hooks, so
// optimizer.step() is recognized by what it does: with gradients off, it writes to a parameter that
// has a gradient. The update ends at the next thing that cannot be part of it: an op with gradients
// on, a batch, a recorded value, or the end of the trace.
#pragma once

#include <ATen/core/ivalue.h>

namespace samestep {

/// Call this before each outermost op outside the backward pass. It learns the parameters from the
/// arguments of ops with gradients on, and tells the recorder when an update begins or ends.
void detect_update(std::string_view op, c10::ArrayRef<const c10::IValue> arguments);

/// Adds a parameter to those that the trace digests, even if no op on this rank uses it. Anything
/// but a leaf that requires a gradient is ignored.
void note_parameter(const at::Tensor& parameter);

/// Adds a buffer to those that the trace digests. Batch norm's are found without this.
void note_buffer(const at::Tensor& buffer);

/// Returns the parameters and buffers of the last update, and forgets them. They are kept alive
/// until then, so that a trace that outlives the model still sees what became of them.
std::vector<at::Tensor> take_last_tensors();

/// Ends the update that is under way, if there is one, and with it the trace's step.
void finish_detected_update();

}  // namespace samestep
