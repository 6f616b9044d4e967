// Makes a Group: from a launcher's ranks, from the caller's own c10d objects, or from another
// group.
#include <ATen/Context.h>

#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/error.h"
#include "base/error_text.h"
#include "base/gpus.h"
#include "distributed/agreement.h"
#include "distributed/backends.h"
#include "distributed/digest_comparison.h"
#include "distributed/rendezvous.h"
#include "distributed/shutdown.h"

namespace samestep {
namespace {

/// What Group::register_backend() has been given.
using Factories =
    Locked<std::map<at::DeviceType, std::function<BackendPointer(const BackendRequest&)>>>;

/// Throws std::runtime_error if devices of this type need NCCL, and the build has none. Call it
/// before connect(), which would blame the network for that error.
void require_backend(at::DeviceType type) {
  if (type == at::kCUDA && !Factories()->contains(type)) {
    require_nccl();
  }
}

StorePointer below(const std::string& prefix, const StorePointer& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

/// Connects ranks that all have `store`, and sets the backends. Gloo is made even on GPUs, since
/// the ranks' small messages are CPU tensors.
void connect(std::string_view who, Backends& backends, const StorePointer& store) {
  try {
    backends.store = share(store);
    backends.host = own(make_gloo(below("gloo", store), backends));
    const StorePointer place = below("nccl", store);
    if (const at::DeviceType type = backends.device.type(); Factories()->contains(type)) {
      const auto factory = Factories()->at(type);
      const BackendPointer made = factory({.store = place,
                                           .rank = backends.rank,
                                           .size = backends.size,
                                           .device = backends.device,
                                           .timeout = backends.timeout});
      require(made.defined(), "the factory of register_backend() has returned null.");
      backends.gpu = own(made);
      backends.gpu->setBoundDeviceId(backends.device);
    } else if (type == at::kCUDA) {
      backends.gpu = own(make_nccl(place, backends));
    }
  } catch (const std::exception& error) {
    fail<std::runtime_error>("{}", not_connected(who, error_text(error)));
  }
}

/// Makes a group of backends that the caller has connected. `store` may be null.
Group adopt(Backends backends, at::Device device, const StorePointer& store) {
  backends.device = choose_device("from_c10d", device);
  if (store.defined()) {
    backends.store = share(below("samestep", store));
    // A store may have been told to wait for ever, which Gloo would read as not at all.
    backends.timeout = store->getTimeout().count() > 0 ? store->getTimeout() : backends.timeout;
  }
  Group group(std::move(backends));
  bind_device("from_c10d", group, group.device());
  return group;
}

}  // namespace

void Group::register_backend(at::DeviceType type,
                             std::function<BackendPointer(const BackendRequest&)> factory) {
  require(factory != nullptr, "register_backend: the factory is empty. Pass a function.");
  Factories()->insert_or_assign(type, std::move(factory));
}

Group Group::from_env(const GroupOptions& options) {
  in_range("from_env", "timeout, in milliseconds,", options.timeout.count(), 1, int64_t{1} << 40);
  const Launch launch = find_launch().value_or(Launch{});
  if (launch.ranks > 1 && (options.device || gpu_count() > 0)) {
    require_backend(options.device.value_or(gpu_type()).type());
  }
  const at::Device device = choose_device("from_env", options.device);
  require(device.is_cpu() || device.type() == gpu_type(),
          "from_env: the device must be the CPU or a GPU of torch's accelerator; got {}. Use one "
          "of those.",
          device.str());
  if (!device.is_cpu()) {
    at::globalContext().lazyInitDevice(device.type());
    at::accelerator::setDeviceIndex(device.index());
  }
  Backends backends{.rank = launch.rank,
                    .size = launch.ranks,
                    .device = device.is_cpu() ? at::kCPU : device,
                    .timeout = options.timeout};
  if (launch.ranks > 1) {
    const Rendezvous place = meet("from_env", gpu_identity(backends.device), options.timeout);
    connect("from_env", backends, below(place.prefix, place.store));
  }
  const Group group(std::move(backends));
  agree(group, "from_env", Record().add("the device type", c10::DeviceTypeName(device.type())),
        "Pass one .device on all ranks.");
  return group;
}

Group Group::from_c10d(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device) {
  return from_c10d(backend, device, {});
}

Group Group::from_c10d(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device,
                       const StorePointer& store) {
  require(backend.defined(), "from_c10d: the backend is null. Pass one that is connected.");
  Backends backends{.rank = backend->getRank(), .size = backend->getSize()};
  (is_nccl(*backend) ? backends.gpu : backends.host) = share(backend);
  return adopt(std::move(backends), device, store);
}

Group Group::from_process_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                at::Device device) {
  require(group.defined(), "from_c10d: the process group is null. Pass one that is connected.");
  return adopt(usable_backends_of(*group), device, group->getStore());
}

c10::intrusive_ptr<c10d::ProcessGroup> Group::to_c10d() const {
  using Kind = c10d::ProcessGroup::BackendType;
  const Backends& own = *backends_;
  const StorePointer store =
      size() == 1 ? StorePointer(c10::make_intrusive<c10d::HashStore>()) : unshare(own.store);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, static_cast<int>(rank()),
                                                       static_cast<int>(size()));
  const auto host = own.host || own.gpu ? unshare(own.host) : make_gloo(store, own);
  // Gloo also carries CUDA tensors, where NCCL does not. Whichever backend there is gets them all,
  // and says itself what it cannot carry.
  for (const at::DeviceType type : std::set{at::kCPU, gpu_type()}) {
    const bool nccl = own.gpu && (type != at::kCPU || !host.defined());
    group->setBackend(type, nccl ? Kind::NCCL : Kind::GLOO, nccl ? unshare(own.gpu) : host);
  }
  group->setDefaultBackend(own.gpu ? Kind::NCCL : Kind::GLOO);
  return group;
}

Group Group::split(int64_t color, int64_t key) const {
  if (size() == 1) {
    return *this;
  }
  require(backends_->store != nullptr,
          "split: the new groups need a store to meet at, and this group was made from a backend "
          "alone. Call from_c10d(backend, device, store).");
  require_backend(device().type());
  const std::string token = fresh_token(*this, "split");
  // The key and the present rank of each rank of this color.
  std::vector<std::pair<int64_t, int64_t>> members;
  for (const auto& [its_color, member] :
       gather_values(*this, "split", std::pair(color, std::pair(key, rank())))) {
    if (its_color == color) {
      members.push_back(member);
    }
  }
  std::ranges::sort(members);
  Backends part{.rank = std::ranges::find(members, std::pair(key, rank())) - members.begin(),
                .size = std::ssize(members),
                .device = device(),
                .timeout = backends_->timeout};
  // No rank returns early, since the store's server may end with its process.
  together(*this, "split", [&] {
    if (part.size > 1) {
      connect("split", part, below(text("split/{}/{}", token, color), unshare(backends_->store)));
    }
  });
  return Group(std::move(part));
}

}  // namespace samestep
