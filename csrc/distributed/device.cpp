#include "distributed/device.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include "base/error.h"
#include "base/gpus.h"
#include "base/launch.h"

namespace samestep {

c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted) {
  // Counting GPUs starts the CUDA driver, which a program that asks for the CPU must be spared.
  if (wanted ? !wanted->is_cuda() : gpu_count() == 0) {
    return wanted.value_or(c10::kCPU);
  }
  c10::Device device = wanted.value_or(c10::kCUDA);
  const std::optional<Launch> found = find_launch();
  const Launch launch = found.value_or(Launch{});
  const std::optional<int64_t> own = gpu_of(launch, gpu_count());
  require(device.has_index() ? device.index() < gpu_count() : own.has_value(),
          "{}: each local rank needs a GPU of its own; got {} local ranks on {}, and {} GPUs. "
          "Start fewer ranks here, or pass the CPU as the device.",
          who, std::max(launch.local_ranks, launch.local_rank + 1), device.str(),
          int64_t{gpu_count()});
  if (!device.has_index()) {
    device.set_index(found ? static_cast<c10::DeviceIndex>(own.value_or(0))
                           : at::detail::getCUDAHooks().getCurrentDevice());
  }
  return device;
}

}  // namespace samestep
