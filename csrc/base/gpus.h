// Describes the GPUs and their libraries, and chooses this rank's device. It asks the libraries
// that torch has already loaded, so that the build needs no CUDA toolkit.
#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "base/record.h"

namespace samestep {

/// The GPUs that this process can see. Asking starts the CUDA driver.
c10::DeviceIndex gpu_count();

/// The device that this rank takes, in Group::from_env() and in Python's prepare() alike. It is
/// `wanted`, or by default a GPU if there is one and else the CPU. A GPU without an index becomes
/// that of the local rank or, without a launcher, the current one. Throws std::invalid_argument, in
/// the name of `who`, if there are too few GPUs for the local ranks.
c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted);

/// Whether this process has a CUDA context on the GPU.
bool is_started(c10::Device gpu);

/// A GPU on which this process has a CUDA context, the current one if possible, or else nothing.
std::optional<c10::Device> started_gpu();

/// The GPU's model name, or "unknown".
std::string gpu_model(c10::Device gpu);

/// A name that is the same in all processes that use this GPU, whatever index they know it by, and
/// that no other GPU has. It is empty for the CPU, and if the driver does not tell.
std::string gpu_identity(c10::Device device);

/// The versions of the cuDNN, cuBLAS and NCCL that torch has loaded, each "unknown" if it has none.
const Record& gpu_libraries();

}  // namespace samestep
