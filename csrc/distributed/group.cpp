// The public Group: how the ranks that a launcher started connect, and what they can do together.
#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/error.h"
#include "distributed/agreement.h"
#include "distributed/backends.h"
#include "distributed/device.h"
#include "distributed/rendezvous.h"
#include "distributed/shutdown.h"
#include "runtime/error_text.h"
#include "runtime/gpus.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"

namespace samestep {
namespace {

/// Meets the other ranks, and sets the backends. Gloo is made even on GPUs, since the ranks' small
/// messages are CPU tensors.
void connect(Backends& backends, const Launch& launch, std::chrono::milliseconds timeout) {
  const Rendezvous place = meet("from_env", gpu_identity(backends.device), timeout);
  const auto meeting = [&](const char* name) {
    return Meeting{
        .store = c10::make_intrusive<c10d::PrefixStore>(place.prefix + name, place.store),
        .launch = launch,
        .timeout = timeout};
  };
  try {
    backends.host = own(make_gloo(meeting("gloo")));
    if (backends.device.is_cuda()) {
      backends.gpu = own(make_nccl(meeting("nccl"), backends.device));
    }
  } catch (const std::exception& error) {
    fail<std::runtime_error>("{}", not_connected("from_env", error_text(error)));
  }
}

}  // namespace

Group::Group(at::Device device) : Group(Backends{.device = device}) {}

Group::Group(Backends&& backends) : backends_(std::make_shared<Backends>(std::move(backends))) {}

Group Group::from_env(const GroupOptions& options) {
  in_range("from_env", "timeout, in milliseconds,", options.timeout.count(), 1, int64_t{1} << 40);
  const Launch launch = find_launch().value_or(Launch{});
  // Report a build without NCCL before connect(), which would blame the network for that error.
  if (launch.ranks > 1 && (options.device ? options.device->is_cuda() : gpu_count() > 0)) {
    require_nccl();
  }
  const at::Device device = choose_device("from_env", options.device);
  require(device.is_cpu() || device.is_cuda(),
          "from_env: the device must be a CPU or CUDA one; got {}. Use one of those.",
          device.str());
  if (device.is_cuda()) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
  }
  Backends backends{
      .rank = launch.rank, .size = launch.ranks, .device = device.is_cpu() ? at::kCPU : device};
  if (launch.ranks > 1) {
    connect(backends, launch, options.timeout);
  }
  const Group group(std::move(backends));
  agree(group, "from_env", Record().add("the device type", c10::DeviceTypeName(device.type())),
        "Pass one .device on all ranks.");
  return group;
}

Group Group::from_c10d(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device) {
  require(backend.defined(), "from_c10d: the backend is null. Pass one that is connected.");
  Backends backends{.rank = backend->getRank(),
                    .size = backend->getSize(),
                    .device = choose_device("from_c10d", device)};
  (is_nccl(*backend) ? backends.gpu : backends.host) = share(backend);
  Group group(std::move(backends));
  bind_device("from_c10d", group, group.device());
  return group;
}

int64_t Group::rank() const {
  return backends_->rank;
}

int64_t Group::size() const {
  return backends_->size;
}

at::Device Group::device() const {
  return backends_->device;
}

void Group::barrier() const {
  agree(*this, "barrier");
}

void Group::broadcast(const at::Tensor& tensor, int64_t root) const {
  broadcast_all(*this, {tensor}, in_range("broadcast", "root", root, 0, size() - 1));
}

at::Tensor Group::all_gather(const at::Tensor& rows) const {
  return gather_rows(*this, "all_gather", rows.dim() == 0 ? rows.unsqueeze(0) : rows);
}

at::Tensor gather_rows(const Group& group, std::string_view who, const at::Tensor& rows) {
  if (group.size() == 1) {
    return rows.detach();
  }
  const Unobserved unobserved;
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = 0;
  const std::string form = describe(at::empty(shape, rows.scalar_type()));
  std::vector<int64_t> counts;
  // Tensors on different kinds of device would take different backends, and wait for each other for
  // ever. Unless all ranks' rows are on a GPU, they all travel from the CPU.
  bool all_on_gpus = true;
  for (const std::string& count :
       agree(group, who, Record().add("a tensor's dtype and its sizes after the first", form),
             "Pad the tensors to one shape.",
             text("{} {}", rows.size(0), rows.is_cuda() ? "cuda" : "host"))) {
    all_on_gpus = all_on_gpus && count.ends_with("cuda");
    counts.push_back(std::stoll(count));
  }
  // The collective needs equally many bytes from each rank, so short ones are padded for the trip.
  shape[0] = std::ranges::max(counts);
  const at::Tensor padded =
      at::zeros(shape, rows.options().device(all_on_gpus ? rows.device() : at::kCPU));
  padded.narrow(0, 0, rows.size(0)).copy_(rows.detach());
  shape.insert(shape.begin(), group.size());
  const at::Tensor all =
      padded.numel() == 0
          ? at::empty(shape, rows.options())
          : gather_bytes(group, bytes_of(padded)).view(rows.scalar_type()).view(shape);
  std::vector<at::Tensor> pieces = all.unbind();
  for (size_t rank = 0; rank < pieces.size(); ++rank) {
    pieces[rank] = pieces[rank].narrow(0, 0, counts[rank]);
  }
  return at::cat(pieces).to(rows.device());
}

}  // namespace samestep
