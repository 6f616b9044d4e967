// The ranks of a job. One process is a group of one.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/export.h>

#include <chrono>
#include <memory>
#include <optional>

namespace samestep {

struct Backends;

struct GroupOptions {
  /// By default this rank's GPU if there is one, else the CPU.
  std::optional<at::Device> device = std::nullopt;
  /// How long a rank waits for the others before it throws std::runtime_error.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

/// Copies share the connections. Every rank must make the same collective calls in the same
/// sequence, from one thread at a time.
class SAMESTEP_API Group {
 public:
  /// A group of one, whatever the environment says.
  explicit Group(at::Device device = at::kCPU);

  /// Joins the ranks that torchrun, srun or mpirun started: NCCL for CUDA, Gloo for the CPU.
  static Group from_env(const GroupOptions& options = {});

  int64_t rank() const;
  int64_t size() const;
  at::Device device() const;

  void barrier() const;
  void broadcast(const at::Tensor& tensor, int64_t root = 0) const;
  /// A plain sum in place. Its bits depend on the number of ranks; GradientReducer's do not.
  void all_reduce(const at::Tensor& tensor) const;
  /// All ranks' rows, joined along the first dimension.
  at::Tensor all_gather(const at::Tensor& rows) const;

  /// For the library's own use.
  explicit Group(Backends&& backends);
  const Backends& backends() const { return *backends_; }

 private:
  std::shared_ptr<const Backends> backends_;
};

}  // namespace samestep
