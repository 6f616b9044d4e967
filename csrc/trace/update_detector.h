// LibTorch's optimizers have no hooks, so a C++ trace finds optimizer.step() by what it does: with
// gradients off, it writes to a parameter that has a gradient. The step ends at the next thing that
// is no part of that: an op with gradients on, a batch, a recorded value, or the trace's end.
#pragma once

#include <ATen/core/ivalue.h>

namespace samestep {

/// Looks at an outermost op outside backward, before it runs.
void detect_update(std::string_view op, c10::ArrayRef<const c10::IValue> arguments);

/// Makes a parameter known that this rank's forward pass may never use.
void note_parameter(const at::Tensor& parameter);

void finish_detected_update();

}  // namespace samestep
