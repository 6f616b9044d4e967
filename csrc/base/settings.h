// The settings that decide a run's bits besides its data and seeds. Traces and checkpoints record
// them, so that a change can be named as the cause of a difference.
#pragma once

#include "base/record.h"

namespace samestep {

/// Gives platform() the full version of the torch that is loaded, which only Python knows. Call it
/// before any other thread uses the library.
void name_torch(const std::string& version);

/// The torch build, the CPU's instruction set, the GPU model and the thread count. Once a GPU is
/// in use, it also has gpu_libraries() and says where TF32 is allowed.
Record platform();

/// What decides the bits of a sample that is computed on the CPU: the torch build, and the CPU's
/// instruction set and vendor.
std::string sample_platform();

/// The fields of platform(), and then torch's switches for determinism and precision.
Record settings();

}  // namespace samestep
