// Connects the ranks that work together, and offers the basic collectives among them.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/base/export.h>

#include <chrono>
#include <concepts>
#include <functional>
#include <memory>
#include <optional>

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
}  // namespace c10d

namespace samestep {

struct Backends;

/// Configures Group::from_env().
struct GroupOptions {
  /// The device that this rank computes on. It defaults to torch's accelerator, such as CUDA, ROCm
  /// or XPU, if the machine has such a GPU, and else to the CPU. A GPU without an index means that
  /// of this rank's local number or, without a launcher, the current one.
  std::optional<at::Device> device = std::nullopt;
  /// How long a rank waits for the others, from 1 to 2^40 milliseconds. A wait for CPU tensors
  /// then throws std::runtime_error. One for CUDA tensors cannot: NCCL's watchdog ends the process.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

/// What a factory needs to connect one rank; see Group::register_backend().
struct BackendRequest {
  /// Where the ranks find each other, under a prefix of their own.
  const c10::intrusive_ptr<c10d::Store>& store;
  int64_t rank = 0;
  int64_t size = 1;
  at::Device device = at::kCPU;
  std::chrono::milliseconds timeout{};
};

/// The ranks that work together. A single process is a group of one, whose collectives return at
/// once, so the same program runs with or without a launcher.
///
/// Copies share the connections. Every rank must make the same collective calls in the same
/// sequence, from one thread at a time. Each of them throws std::runtime_error if another rank has
/// died or does not arrive within the timeout, except that NCCL then ends the process.
///
/// The last copy shuts the connections down, so let it end before main() does. If it ends because
/// of an exception, or the other ranks do not follow within 20 seconds, it aborts them instead.
///
/// ```cpp
/// const auto group = samestep::Group::from_env({.device = torch::kCPU});
/// const torch::Tensor count = torch::ones(1);
/// group.all_reduce(count);
/// assert(count.item<int64_t>() == group.size());
/// assert(group.all_gather(torch::tensor({group.rank()})).equal(torch::arange(group.size())));
/// ```
class SAMESTEP_API Group {
 public:
  /// Makes a group of one on `device`, even if a launcher has started other ranks.
  explicit Group(at::Device device = at::kCPU);

  /// Collective. Joins the ranks that torchrun, srun or mpirun started, over Gloo and, on GPUs,
  /// also over the accelerator's backend. Without a launcher it returns a group of one. A GPU also
  /// becomes this thread's current device.
  ///
  /// Throws std::invalid_argument if an option or a launcher's variable is invalid or missing, if a
  /// local rank has no GPU of its own, or if the ranks chose different types of device. Throws
  /// std::runtime_error if the port is in use, or if the ranks do not meet in time, or need NCCL in
  /// a build without it.
  static Group from_env(const GroupOptions& options = {});

  /// Tells from_env() and split() how to connect the ranks' devices of this type. NCCL is built in
  /// for CUDA and ROCm. The tensors of any other accelerator travel over Gloo, through the host,
  /// unless you register its backend, such as XCCL. The results are the same either way.
  ///
  /// `factory` is collective, and its backend must have `broadcast`, `allreduce`, `allgather` and
  /// `alltoall`. Call this before you make a group. A later call replaces the factory.
  ///
  /// ```cpp
  /// samestep::Group::register_backend(torch::kXPU, [](const samestep::BackendRequest& /*asked*/) {
  ///   c10::intrusive_ptr<c10d::Backend> backend;
  ///   // Set it to a ProcessGroupXCCL of the request's store, rank and size here.
  ///   return backend;
  /// });
  /// ```
  static void register_backend(
      at::DeviceType type,
      std::function<c10::intrusive_ptr<c10d::Backend>(const BackendRequest&)> factory);

  /// Makes a group of the ranks of your own c10d backend, such as a ProcessGroupGloo or a
  /// ProcessGroupNCCL, which compute on `device`. NCCL is bound to that device unless it is bound
  /// already. Shutting the backend down is left to you.
  ///
  /// Throws std::invalid_argument if `backend` is null or there is no such GPU, and
  /// std::runtime_error if NCCL has started on another GPU.
  static Group from_c10d(const c10::intrusive_ptr<c10d::Backend>& backend,
                         at::Device device = at::kCPU);

  /// Does the same, and also takes the store at which the backend's ranks met. split() needs it,
  /// and so does a stream, whose ranks compare their rows through it.
  static Group from_c10d(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device,
                         const c10::intrusive_ptr<c10d::Store>& store);

  /// Does the same for a c10d::ProcessGroup, whose backends and store it takes. It also throws
  /// std::invalid_argument if that serves neither the CPU nor a GPU. It is a template because a
  /// pointer to a class such as ProcessGroupGloo would otherwise match both overloads.
  template <std::same_as<c10d::ProcessGroup> ProcessGroup>
  static Group from_c10d(const c10::intrusive_ptr<ProcessGroup>& group,
                         at::Device device = at::kCPU) {
    return from_process_group(group, device);
  }

  /// Returns a c10d::ProcessGroup over this group's connections, for collectives that Group does
  /// not have. Use it only while a copy of this group lives, and not during a call of samestep's.
  /// A group of one gives one over Gloo, so the same program runs without a launcher.
  ///
  /// ```cpp
  /// const auto group = samestep::Group::from_env({.device = torch::kCPU});
  /// std::vector<torch::Tensor> largest{torch::tensor({group.rank()})};
  /// group.to_c10d()->allreduce(largest, {.reduceOp = c10d::ReduceOp::MAX})->wait();
  /// assert(largest[0].item<int64_t>() == group.size() - 1);
  /// ```
  c10::intrusive_ptr<c10d::ProcessGroup> to_c10d() const;

  /// Collective. Divides the ranks by `color`, and returns the group of those that passed the same
  /// as this one. They are numbered by rising `key`, and among equal keys by their rank here. The
  /// new group has connections of its own, and this group's device and timeout.
  ///
  /// Throws std::invalid_argument if the group was made from a backend without its store, and
  /// std::runtime_error if the ranks cannot connect, or need NCCL in a build without it.
  ///
  /// ```cpp
  /// const auto world = samestep::Group::from_env();
  /// const samestep::Group pair = world.split(/*color=*/world.rank() / 2);
  /// assert(pair.rank() == world.rank() % 2);
  /// ```
  Group split(int64_t color, int64_t key = 0) const;

  /// Returns this process's number in the group, from 0 to `size() - 1`.
  int64_t rank() const;

  /// Returns the number of ranks.
  int64_t size() const;

  /// Returns the device that this rank computes on.
  at::Device device() const;

  /// Collective. Returns once every rank has called it.
  void barrier() const;

  /// Collective. Overwrites `tensor` with that of rank `root`. Its dtype and shape must be the
  /// same on all ranks, which is not checked. Throws std::invalid_argument unless `root` is from
  /// 0 to `size() - 1`.
  void broadcast(const at::Tensor& tensor, int64_t root = 0) const;

  /// Collective. Overwrites `tensor` with its sum over all ranks. Its dtype and shape must be the
  /// same on all ranks, which is not checked. The rounding of this sum depends on the number of
  /// ranks; use GradientReducer where it must not.
  void all_reduce(const at::Tensor& tensor) const;

  /// Collective. Returns all ranks' `rows`, detached and joined along the first dimension in the
  /// sequence of the ranks. A scalar counts as one row, and the ranks may have different numbers of
  /// rows. Throws std::invalid_argument on every rank if the dtypes or the other dimensions differ.
  at::Tensor all_gather(const at::Tensor& rows) const;

  /// This constructor and backends() are for the library's own use; they are not API.
  explicit Group(Backends&& backends);
  const Backends& backends() const { return *backends_; }

 private:
  static Group from_process_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                  at::Device device);

  std::shared_ptr<const Backends> backends_;
};

}  // namespace samestep
