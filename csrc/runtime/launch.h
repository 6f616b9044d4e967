// What the launcher's environment variables say about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace samestep {

/// The value of an environment variable, or nothing if it is unset or empty.
std::optional<std::string> env(const char* name);

/// The variable's value, or `fallback` if it is unset. Throws std::invalid_argument unless it is an
/// integer from `low` to `high`.
int64_t env_integer(const char* name, int64_t fallback, int64_t low, int64_t high);

/// This process's rank and the number of ranks: in the whole job, and (local) on this machine.
struct Launch {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  int64_t local_ranks = 1;
};

/// Reads the variables of torchrun, Open MPI or Slurm, whichever of these is found first. Returns
/// nothing without a launcher. Throws std::invalid_argument if a variable is malformed or out of
/// range, or if there are several ranks and this one's number is missing.
std::optional<Launch> find_launch();

/// find_launch() for a trace, which must not stop a program that has a launcher of its own.
/// Lightning's sets WORLD_SIZE and LOCAL_RANK, but not RANK. Variables that make no sense give rank
/// 0 of 1.
Launch guess_launch();

}  // namespace samestep
