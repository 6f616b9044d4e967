// What the launcher's environment variables say about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace samestep {

/// The value of an environment variable, or nothing if it is unset or empty.
std::optional<std::string> env(const char* name);

/// This process's rank and the number of ranks: in the whole job, and (local) on this machine.
struct Launch {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  /// Where the launcher does not tell, this is the least number that the local rank allows.
  int64_t local_ranks = 1;
  /// Whether the launcher may show each rank only its own GPUs, as srun and mpirun can, and
  /// as Kubernetes does for the pods of a Kubeflow job.
  bool hides_gpus = false;
  /// A name that all ranks of this launch share and no other launch has, or empty.
  std::string job = {};
};

/// Reads the variables of torchrun, Open MPI or Slurm, whichever of these is found first. Returns
/// nothing without a launcher. Throws std::invalid_argument if a variable is malformed or out of
/// range, or if there are several ranks and this one's number is missing.
std::optional<Launch> find_launch();

/// find_launch() for a trace, which must not stop a program that has a launcher of its own.
/// Lightning's sets WORLD_SIZE and LOCAL_RANK, but not RANK. Variables that make no sense give rank
/// 0 of 1.
Launch guess_launch();

/// Which of the `visible` GPUs a rank takes, or nothing if its machine has too few for its ranks.
std::optional<int64_t> gpu_of(const Launch& launch, int64_t visible);

/// A name that the ranks on this machine share. Those of two torchrun agents count as apart.
std::string machine_name();

/// Where the ranks of a launch find each other.
struct Address {
  std::string host;
  uint16_t port = 0;
  /// Whether this process must start the store's server.
  bool serves = false;
};

/// Throws std::invalid_argument if MASTER_ADDR is needed and missing, or MASTER_PORT is malformed.
Address address_of(const Launch& launch);

}  // namespace samestep
