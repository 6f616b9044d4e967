// What the launcher's environment variables say about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace samestep {

/// Unset and empty are the same.
std::optional<std::string> env(const char* name);

/// The variable's value, or `fallback` if it is unset. Throws std::invalid_argument unless it is an
/// integer from `low` to `high`.
int64_t env_integer(const char* name, int64_t fallback, int64_t low, int64_t high);

struct Launch {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  int64_t local_ranks = 1;
};

/// Reads torchrun's, Open MPI's or Slurm's variables, in that order. Nothing without a launcher.
std::optional<Launch> find_launch();

}  // namespace samestep
