// What, besides data and seeds, decides a run's bits.
#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "base/record.h"

namespace samestep {

/// The GPU that this process has started to use, if any.
std::optional<c10::Device> started_gpu();

/// The torch build, the CPU's instruction set, the GPU model and the thread count.
Record platform();

/// platform() and the determinism and precision switches.
Record settings();

}  // namespace samestep
