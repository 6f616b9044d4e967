// What the launcher's environment variables say about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace samestep {

/// Unset and empty are the same.
std::optional<std::string> env(const char* name);

struct Launch {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  int64_t local_ranks = 1;
};

/// Reads torchrun's, Open MPI's or Slurm's variables, in that order. Nothing without a launcher.
std::optional<Launch> find_launch();

struct Rendezvous {
  std::string host;
  uint16_t port = 0;
};

/// MASTER_ADDR and MASTER_PORT.
Rendezvous find_rendezvous(const Launch& launch);

}  // namespace samestep
