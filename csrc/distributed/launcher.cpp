#include "distributed/launcher.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include <atomic>

#include "base/error.h"

namespace samestep {

StoreChoice choose_store() {
  const Launch launch = find_launch().value_or(Launch{});
  static std::atomic<int> groups_made = 0;
  const auto host = env("MASTER_ADDR");
  require(host || launch.local_ranks == launch.ranks,
          "from_env: {} ranks need MASTER_ADDR, which is not set. Export it as the host of rank 0.",
          launch.ranks);
  // torchrun's agent serves the store itself, and keeps its entries when it restarts the
  // ranks. With the attempt's number in the prefix, they do not read the addresses of ranks
  // that have died.
  const std::string attempt = env("TORCHELASTIC_RESTART_COUNT").value_or("0");
  return {.host = host.value_or("127.0.0.1"),
          .port = static_cast<uint16_t>(env_integer("MASTER_PORT", 29500, 1, 65535)),
          .serves = launch.rank == 0 && env("TORCHELASTIC_USE_AGENT_STORE") != "True",
          .prefix = text("samestep/{}/{}/", attempt, groups_made++)};
}

c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted) {
  // Counting GPUs starts the CUDA driver, which a program that asks for the CPU must be spared.
  if (wanted ? !wanted->is_cuda() : gpu_count() == 0) {
    return wanted.value_or(c10::kCPU);
  }
  c10::Device device = wanted.value_or(c10::kCUDA);
  const std::optional<Launch> launch = find_launch();
  const int64_t local_ranks = launch ? std::max(launch->local_ranks, launch->local_rank + 1) : 1;
  require((device.has_index() ? device.index() + 1 : local_ranks) <= gpu_count(),
          "{}: each local rank needs a GPU of its own; got {} local ranks on {}, and {} GPUs. "
          "Start fewer ranks here, or pass the CPU as the device.",
          who, local_ranks, device.str(), int64_t{gpu_count()});
  if (!device.has_index()) {
    device.set_index(launch ? static_cast<c10::DeviceIndex>(launch->local_rank)
                            : at::detail::getCUDAHooks().getCurrentDevice());
  }
  return device;
}

}  // namespace samestep
