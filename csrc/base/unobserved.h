// Hides the library's own tensor ops from traces, guards and autograd.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

namespace samestep {

/// While it lives, this thread's ops reach no RecordFunction callback and record no gradients.
/// Otherwise a trace would hold ops that the user's program never called.
struct Unobserved {
  at::RecordFunctionGuard no_callbacks{false};
  c10::NoGradGuard no_grad;
};

}  // namespace samestep
