// What the variables of each launcher mean. Slurm's are as the manuals of srun and salloc give
// them.
#include "base/launch.h"

#include "support.h"

namespace samestep {
namespace {

using Variables = std::map<std::string, std::string>;

/// Calls `function` in an environment that has only these variables.
template <typename Function>
auto under(const Variables& variables, const Function& function) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) {
    entries.emplace_back(name).append("=").append(value);
  }
  std::vector<char*> pointers(entries.size() + 1);
  std::ranges::transform(entries, pointers.begin(), [](std::string& e) { return e.data(); });
  const std::unique_ptr<char*, void (*)(char**)> restore(std::exchange(environ, pointers.data()),
                                                         [](char** before) { environ = before; });
  return function();
}

/// The first task of `srun -N1 -n2` in an allocation of 8 tasks, with these changes.
Variables srun_task(Variables changes = {}) {
  changes.merge(Variables{{"SLURM_JOB_ID", "4711"},
                          {"SLURM_STEP_ID", "3"},
                          {"SLURM_NTASKS", "8"},
                          {"SLURM_STEP_NUM_TASKS", "2"},
                          {"SLURM_STEP_NUM_NODES", "1"},
                          {"SLURM_PROCID", "0"},
                          {"SLURM_LOCALID", "0"}});
  return changes;
}

Launch launch_under(const Variables& variables) {
  return under(variables, find_launch).value_or(Launch{.ranks = 0});
}

Address address_under(const Variables& variables) {
  return under(variables, [] { return address_of(find_launch().value_or(Launch{})); });
}

TEST(Launch, AStepHasItsOwnSize) {
  EXPECT_EQ(launch_under(srun_task()).ranks, 2);
  EXPECT_EQ(launch_under(srun_task()).local_ranks, 2);
  EXPECT_EQ(launch_under(srun_task({{"WORLD_SIZE", "4"}, {"RANK", "3"}})).rank, 3);
}

TEST(Launch, TheShellOfSallocIsNoRank) {
  for (const char* step : {"4294967290", "-6", "4294967291", ""}) {
    EXPECT_FALSE(under(srun_task({{"SLURM_STEP_ID", step}}), find_launch)) << step;
  }
}

TEST(Launch, AStepOnOneNodeNeedsNoAddressAndHasAPortOfItsOwn) {
  const Address first = address_under(srun_task());
  const Address second = address_under(srun_task({{"SLURM_PROCID", "1"}, {"SLURM_LOCALID", "1"}}));
  EXPECT_EQ(first.host, "127.0.0.1");
  EXPECT_EQ(first.port, second.port);
  EXPECT_TRUE(first.serves && !second.serves);
  EXPECT_NE(first.port, address_under(srun_task({{"SLURM_JOB_ID", "4712"}})).port);
  EXPECT_NE(first.port, address_under(srun_task({{"SLURM_STEP_ID", "4"}})).port);
  EXPECT_EQ(address_under(srun_task({{"MASTER_ADDR", "127.0.0.1"}})).port, 29500);
  EXPECT_TRUE(throws([] { address_under(srun_task({{"SLURM_STEP_NUM_NODES", "2"}})); },
                     {"need MASTER_ADDR", "scontrol show hostnames"}));
}

TEST(Launch, ARankThatSeesOnlyItsOwnGpuTakesIt) {
  const Launch task = launch_under(srun_task({{"SLURM_PROCID", "1"}, {"SLURM_LOCALID", "1"}}));
  EXPECT_EQ(gpu_of(task, 1), 0);
  EXPECT_EQ(gpu_of(task, 8), 1);
  EXPECT_FALSE(gpu_of(task, 0));
  // torchrun shows every rank all GPUs, so there two GPUs are too few for three.
  const Launch rank = launch_under({{"RANK", "0"}, {"WORLD_SIZE", "3"}, {"LOCAL_WORLD_SIZE", "3"}});
  EXPECT_FALSE(gpu_of(rank, 2));
  EXPECT_EQ(gpu_of(rank, 3), 0);
  // But with --virtual-local-rank it shows each rank one.
  EXPECT_EQ(gpu_of(rank, 1), 0);
}

}  // namespace
}  // namespace samestep
