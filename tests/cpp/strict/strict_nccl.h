// A backend for tests, which carries CPU tensors over Gloo and refuses whatever NCCL would refuse,
// corrupt or hang on. Its name has "nccl" in it, so the library takes its paths for GPUs.
#pragma once

#include <samestep/distributed/group.h>

/// The ranks of `group`, with the strict backend as their only one.
SAMESTEP_API samestep::Group strict_twin(const samestep::Group& group);

/// The strict backend itself, over a connected Gloo backend.
SAMESTEP_API c10::intrusive_ptr<c10d::Backend> strict_over(
    const c10::intrusive_ptr<c10d::Backend>& gloo);
