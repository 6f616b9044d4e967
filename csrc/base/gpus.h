// Describes the GPUs and their libraries, and chooses this rank's device. A GPU here is a device of
// torch's accelerator, whichever that is. Only what torch's interfaces do not tell is asked of the
// vendor's libraries that torch has already loaded, so the build needs no CUDA toolkit.
#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "base/record.h"

namespace samestep {

/// The type of torch's accelerator, or the CPU if it was built without one.
c10::DeviceType gpu_type();

/// The GPUs that this process can see. Asking starts the driver, after which a program can no
/// longer choose them, or use them in a fork.
c10::DeviceIndex gpu_count();

/// The device that this rank takes, in Group::from_env() and in Python's prepare() alike. It is
/// `wanted`, or by default a GPU if there is one and else the CPU. A GPU without an index becomes
/// that of the local rank or, without a launcher, the current one. Throws std::invalid_argument, in
/// the name of `who`, if there are too few GPUs for the local ranks.
///
/// `ranks` is the size of the program's own process group, if it has one. A launcher that has
/// started another number tells nothing about this process: one task of srun may spawn the ranks.
c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted,
                          std::optional<int64_t> ranks = std::nullopt);

/// Whether torch has begun to use the accelerator. Asking does not start the driver.
bool gpus_in_use();

/// Throws std::invalid_argument, in the name of `who`, unless the device computes in float64.
void require_float64(std::string_view who, c10::Device device);

/// Whether so many more bytes would still leave a quarter of the GPU's memory free at the peak that
/// this process has reached. The quarter is for longer batches than those so far. It is false if
/// the device does not tell.
bool has_room_for(c10::Device gpu, int64_t bytes);

/// Whether this process has a context on the GPU.
bool is_started(c10::Device gpu);

/// A GPU on which this process has a context, the current one if possible, or else nothing.
std::optional<c10::Device> started_gpu();

/// The GPU's model name or, if its driver does not tell, the name of its type.
std::string gpu_model(c10::Device gpu);

/// A name that is the same in all processes that use this GPU, whatever index they know it by, and
/// that no other GPU has. It is empty for the CPU, and if the driver does not tell.
std::string gpu_identity(c10::Device device);

/// The versions of the cuDNN, cuBLAS and NCCL that torch has loaded, each "unknown" if it has none.
const Record& gpu_libraries();

}  // namespace samestep
