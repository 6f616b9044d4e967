#include "base/launch.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/hash.h"
#include "base/record.h"

namespace samestep {

std::optional<std::string> env(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

namespace {

constexpr int64_t kMaxRanks = 1 << 20;
constexpr std::string_view kWho = "from_env";

/// The variable's value, or `fallback` if it is unset. Throws std::invalid_argument unless it is an
/// integer from `low` to `high`.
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

/// Reads a launcher's variables, whose names are the arguments. Returns nothing without `ranks`.
std::optional<Launch> read_launch(const char* rank, const char* ranks, const char* local_rank,
                                  const char* local_ranks) {
  if (!env(ranks)) {
    return std::nullopt;
  }
  Launch launch{.ranks = env_integer(ranks, 1, 1, kMaxRanks)};
  require(launch.ranks == 1 || env(rank),
          "{}: {} is {}, but {} is not set. "
          "Start the program with torchrun, srun or mpirun, or unset {}.",
          kWho, ranks, launch.ranks, rank, ranks);
  launch.rank = env_integer(rank, 0, 0, launch.ranks - 1);
  launch.local_rank = env_integer(local_rank, launch.rank, 0, kMaxRanks);
  launch.local_ranks = env_integer(local_ranks, launch.local_rank + 1, 1, kMaxRanks);
  return launch;
}

std::optional<Launch> slurm_launch() {
  // A batch script and the shell of salloc have Slurm's variables too, but only srun starts the
  // other ranks. A program that they start directly must not wait for those. The script has no
  // step, and the shell's has one of the highest 32-bit numbers, which Slurm keeps for itself.
  constexpr int64_t kLastStep = 0xfffffff0;
  const char* step_name = env("SLURM_STEP_ID") ? "SLURM_STEP_ID" : "SLURM_STEPID";
  const int64_t step = parse_integer<int64_t>(env(step_name).value_or("")).value_or(-1);
  if (env("SLURM_JOB_ID") && (step < 0 || step > kLastStep)) {
    return std::nullopt;
  }
  // SLURM_NTASKS may be that of the whole allocation, of which a step can use a part.
  const char* ranks = env("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  auto launch = read_launch("SLURM_PROCID", ranks, "SLURM_LOCALID", "");
  if (launch) {
    launch->hides_gpus = true;
    launch->job = text("slurm {}.{}", env("SLURM_JOB_ID").value_or(""), step);
    if (env_integer("SLURM_STEP_NUM_NODES", 2, 1, kMaxRanks) == 1) {
      launch->local_ranks = launch->ranks;
    }
  }
  return launch;
}

}  // namespace

std::optional<Launch> find_launch() {
  if (auto launch = read_launch("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")) {
    // Kubeflow's PyTorchJob starts one rank in each pod, and sets neither local variable.
    launch->hides_gpus = !env("LOCAL_RANK") && !env("LOCAL_WORLD_SIZE");
    return launch;
  }
  if (auto launch = read_launch("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")) {
    launch->hides_gpus = true;
    launch->job = "mpi " + env("PMIX_NAMESPACE").value_or("");
    return launch;
  }
  return slurm_launch();
}

Launch guess_launch() {
  try {
    if (env("WORLD_SIZE") && !env("RANK") && env("LOCAL_RANK")) {
      const int64_t ranks = env_integer("WORLD_SIZE", 1, 1, kMaxRanks);
      return {.rank = env_integer("LOCAL_RANK", 0, 0, ranks - 1), .ranks = ranks};
    }
    return find_launch().value_or(Launch{});
  } catch (const std::invalid_argument&) {
    return {};
  }
}

std::optional<int64_t> gpu_of(const Launch& launch, int64_t visible) {
  // Under torchrun's --virtual-local-rank, each rank sees one GPU and is told that it is the first.
  const bool own = launch.hides_gpus || (visible == 1 && launch.local_rank == 0);
  const int64_t needed = own ? 1 : std::max(launch.local_ranks, launch.local_rank + 1);
  return visible < needed ? std::nullopt : std::optional(launch.local_rank % visible);
}

std::string machine_name() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return text("{}/{}", host.data(), env("GROUP_RANK").value_or(""));
}

Address address_of(const Launch& launch) {
  const auto host = env("MASTER_ADDR");
  const bool slurm = launch.job.starts_with("slurm");
  require(host || launch.local_ranks == launch.ranks,
          "{}: {} ranks need MASTER_ADDR, which is not set. Export it as the host of rank 0{}.",
          kWho, launch.ranks,
          slurm ? R"(: $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1))" : "");
  // Slurm puts several jobs on one machine, so each takes a port of its own, below those that the
  // system hands out. With MASTER_ADDR it is torch's usual one, for which a firewall may be open.
  const auto usual =
      static_cast<int64_t>(slurm && !host ? 20000 + (hash_text(launch.job) % 9000) : 29500);
  return {.host = host.value_or("127.0.0.1"),
          .port = static_cast<uint16_t>(env_integer("MASTER_PORT", usual, 1, 65535)),
          .serves = launch.rank == 0 && env("TORCHELASTIC_USE_AGENT_STORE") != "True"};
}

}  // namespace samestep
