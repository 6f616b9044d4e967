// The settings that decide a run's bits besides its data and seeds. Traces and checkpoints record
// them, so that a change can be named as the cause of a difference.
#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "base/record.h"

namespace samestep {

/// The GPUs that this process can see. Asking starts the CUDA driver.
c10::DeviceIndex gpu_count();

/// A GPU on which this process has a CUDA context, the current one if possible, or else nothing.
std::optional<c10::Device> started_gpu();

/// The torch build, the CPU's instruction set, the GPU model and the thread count.
Record platform();

/// The fields of platform(), and then torch's switches for determinism and precision.
Record settings();

}  // namespace samestep
