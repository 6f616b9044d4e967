// The callbacks with which a guard watches every op, on every thread.
#pragma once

#include <ATen/record_function.h>

namespace samestep {

/// Starts watching, until the handle is given to at::removeCallback(). An audit needs `inputs`.
at::CallbackHandle watch_ops(bool inputs);

/// In the child of a fork, where no other thread exists, takes their ops off the registry's counts.
void forget_other_threads(struct Registry& all);

}  // namespace samestep
