#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

namespace samestep {

/// While it lives, this thread's ops are neither traced nor differentiated.
struct Unobserved {
  at::RecordFunctionGuard no_callbacks{false};
  c10::NoGradGuard no_grad;
};

}  // namespace samestep
