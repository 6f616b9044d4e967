#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <samestep/distributed/group.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "distributed/agreement.h"
#include "distributed/backends.h"
#include "order/error.h"

namespace samestep {
namespace {

at::Device choose_device(const std::optional<at::Device>& wanted, const Launch& launch) {
  const auto& cuda = at::detail::getCUDAHooks();
  const int64_t gpus = cuda.hasCUDA() ? cuda.deviceCount() : 0;
  at::Device device = wanted.value_or(gpus > 0 ? at::kCUDA : at::kCPU);
  if (device.is_cpu()) {
    return at::kCPU;
  }
  require(device.is_cuda(),
          "from_env: the device must be a CPU or CUDA one; got {}. Use one of those.",
          device.str());
  if (launch.ranks > 1) {
    require_nccl();
  }
  const int64_t local_ranks = std::max(launch.local_ranks, launch.local_rank + 1);
  const int64_t needed = device.has_index() ? device.index() + 1 : local_ranks;
  require(needed <= gpus,
          "from_env: each local rank needs a GPU of its own; got {} local ranks on {}, and {} "
          "GPUs. Start fewer ranks here, or pass {{.device = torch::kCPU}}.",
          local_ranks, device.str(), gpus);
  if (!device.has_index()) {
    device.set_index(static_cast<c10::DeviceIndex>(launch.local_rank));
  }
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
  return device;
}

void connect(Peers& peers, const Launch& launch, std::chrono::milliseconds timeout) {
  static std::atomic<int> groups_made = 0;
  const Rendezvous address = find_rendezvous(launch);
  // torchrun's agent hosts the store, and keeps the keys of attempts that failed.
  const bool hosted = env("TORCHELASTIC_USE_AGENT_STORE") == "True";
  const std::string prefix =
      text("samestep/{}/{}/", env("TORCHELASTIC_RESTART_COUNT").value_or("0"), groups_made++);
  try {
    c10d::TCPStoreOptions options;
    options.port = address.port;
    options.isServer = launch.rank == 0 && !hosted;
    options.waitWorkers = false;
    options.timeout = timeout;
    options.multiTenant = true;
    const auto store = c10::make_intrusive<c10d::TCPStore>(address.host, options);
    const auto meeting = [&](const char* backend) {
      return Meeting{.store = c10::make_intrusive<c10d::PrefixStore>(prefix + backend, store),
                     .launch = launch,
                     .timeout = timeout};
    };
    peers.host = share(make_gloo(meeting("gloo")));
    if (peers.device.is_cuda()) {
      peers.gpu = share(make_nccl(meeting("nccl"), peers.device));
    }
  } catch (const std::exception& error) {
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    fail<std::runtime_error>(
        "from_env: rank {} of {} did not meet its peers at {}:{} within the timeout of {} ms. "
        "Check "
        "that all ranks started, and MASTER_ADDR and MASTER_PORT. c10d says: {}",
        launch.rank, launch.ranks, address.host, address.port, timeout.count(),
        torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
  }
}

}  // namespace

Group::Group(at::Device device) : peers_(std::make_shared<Peers>(Peers{.device = device})) {}

Group Group::from_env(const GroupOptions& options) {
  in_range("from_env", "timeout, in milliseconds,", options.timeout.count(), 1, int64_t{1} << 40);
  const Launch launch = find_launch().value_or(Launch{});
  Peers peers{
      .rank = launch.rank, .size = launch.ranks, .device = choose_device(options.device, launch)};
  if (launch.ranks > 1) {
    connect(peers, launch, options.timeout);
    agree(peers, "from_env",
          Record().add("the device type", c10::DeviceTypeName(peers.device.type())),
          "Pass one .device on all ranks.");
  }
  Group group;
  group.peers_ = std::make_shared<Peers>(std::move(peers));
  return group;
}

int64_t Group::rank() const {
  return peers_->rank;
}

int64_t Group::size() const {
  return peers_->size;
}

at::Device Group::device() const {
  return peers_->device;
}

void Group::barrier() const {
  agree(*peers_, "barrier", {}, "");
}

void Group::broadcast(const at::Tensor& tensor, int64_t root) const {
  peers_->broadcast({tensor}, in_range("broadcast", "root", root, 0, size() - 1));
}

void Group::all_reduce(const at::Tensor& tensor) const {
  peers_->all_reduce(tensor);
}

at::Tensor Group::all_gather(const at::Tensor& rows) const {
  return peers_->gather_rows("all_gather", rows.dim() == 0 ? rows.unsqueeze(0) : rows);
}

}  // namespace samestep
