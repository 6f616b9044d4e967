#include "runtime/launch.h"

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/record.h"

namespace samestep {

constexpr std::string_view kWho = "from_env";

int64_t env_integer(const char* name, int64_t fallback, int64_t low, int64_t high) {
  const auto digits = env(name);
  if (!digits) {
    return fallback;
  }
  const auto value = parse_integer<int64_t>(*digits);
  if (!value) {
    fail(R"({}: {} must be an integer; got "{}". Correct or unset it.)", kWho, name,
         printable(*digits));
  }
  return in_range(kWho, name, *value, low, high);
}

std::optional<std::string> env(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

std::optional<Launch> find_launch() {
  // Each launcher's names for the four fields of a Launch. None is read for Slurm's local ranks.
  using Names = std::array<const char*, 4>;
  constexpr std::array<Names, 3> kLaunchers{{
      {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""},
  }};
  // A batch script has Slurm's variables too, but only srun starts the other ranks. A program that
  // the script starts directly must not wait for them.
  const bool batch_script = env("SLURM_JOB_ID") && !env("SLURM_STEP_ID") && !env("SLURM_STEPID");
  for (const auto& [rank, ranks, local_rank, local_ranks] : kLaunchers) {
    if (!env(ranks) || (batch_script && std::string_view(ranks).starts_with("SLURM"))) {
      continue;
    }
    Launch launch{.ranks = env_integer(ranks, 1, 1, 1 << 20)};
    require(launch.ranks == 1 || env(rank),
            "{}: {} is {}, but {} is not set. "
            "Start the program with torchrun, srun or mpirun, or unset {}.",
            kWho, ranks, launch.ranks, rank, ranks);
    launch.rank = env_integer(rank, 0, 0, launch.ranks - 1);
    launch.local_rank = env_integer(local_rank, launch.rank, 0, 1 << 20);
    launch.local_ranks = env_integer(local_ranks, launch.local_rank + 1, 1, 1 << 20);
    return launch;
  }
  return std::nullopt;
}

Launch guess_launch() {
  try {
    if (env("WORLD_SIZE") && !env("RANK") && env("LOCAL_RANK")) {
      const int64_t ranks = env_integer("WORLD_SIZE", 1, 1, 1 << 20);
      return {.rank = env_integer("LOCAL_RANK", 0, 0, ranks - 1), .ranks = ranks};
    }
    return find_launch().value_or(Launch{});
  } catch (const std::invalid_argument&) {
    return {};
  }
}

}  // namespace samestep
