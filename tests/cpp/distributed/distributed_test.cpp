// Real processes over Gloo, and over NCCL where there are GPUs.
#include <thread>

#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

std::string undisturbed(const Group& group, int64_t steps, int64_t global_batch = 28) {
  Trainer trainer(group);
  trainer.train(steps, global_batch);
  return digest_of(*trainer.model);
}

void check_known_sums(const Group& group) {
  for (const KnownAnswer& known : known_answers("tree")) {
    const std::vector<float> values = known.list<float>(0);
    const std::vector<double> weights = known.list<double>(1);
    torch::nn::Module model;
    const torch::Tensor parameter = model.register_parameter("p", torch::ones({7}, group.device()));
    GradientReducer reducer(model, group);
    auto loader = prepare(Noise(std::ssize(values)), group);
    reducer.backward(*loader.steps(std::ssize(values)).begin(), [&](const Example& batch) {
      const auto slot = batch.target.item<int64_t>();
      return std::pair((parameter * values[slot]).sum(), weights[slot]);
    });
    EXPECT_EQ(indices_of(parameter.grad().view(torch::kInt).to(torch::kLong) & 0xFFFFFFFF),
              Indices(7, static_cast<int64_t>(known.expected[0])))
        << known.line;
  }
}

void check_metrics(const Group& group) {
  for (const auto& [size, batch_size] : {std::pair(21, 2), {101, 8}, {3, 1}, {100, 3}}) {
    auto loader = prepare(Noise(size), group, {.batch_size = batch_size});
    Indices seen;
    for (auto& batch : loader) {
      append(seen, indices_of(loader.gather_for_metrics(batch.target)));
    }
    EXPECT_EQ(seen, range(size));
  }
}

TEST(Ranks, EndWithTheSameWeightsFromOneToFive) {
  const DeterministicGuard guard({.threads = 1});
  for (int ranks = 1; ranks <= 5; ++ranks) {
    on_ranks(ranks, [] {
      const Group group = cpu_group();
      for (const int64_t global_batch : {28, 8, 32}) {
        EXPECT_EQ(undisturbed(group, 9, global_batch), undisturbed(Group(), 9, global_batch));
      }
      EXPECT_NE(undisturbed(group, 9), undisturbed(Group(), 8));
      check_known_sums(group);
      check_metrics(group);
    });
  }
}

TEST(Ranks, ResumeOnOtherNumbers) {
  const DeterministicGuard guard({.threads = 1});
  int64_t done = 0;
  for (const int ranks : {4, 2, 3}) {
    on_ranks(ranks, [&] {
      Trainer trainer(cpu_group(), ranks % 3);
      if (done > 0) {
        load_checkpoint(shared("file"), *trainer.model, trainer.optimizer, trainer.loader);
      }
      trainer.train(2);
      save_checkpoint(shared("file"), *trainer.model, trainer.optimizer, trainer.loader);
      EXPECT_EQ(digest_of(*trainer.model), undisturbed(Group(), done + 2));
    });
    done += 2;
  }
}

TEST(Ranks, ShareOneOrderAndPadWhatRemains) {
  on_ranks(4, [] {
    const Group group = cpu_group();
    torch::manual_seed(100 + group.rank());
    auto loader = prepare(Noise(50), group, {.batch_size = 4, .shuffle = true});
    State state = loader.state_dict();
    state.position = 12;
    loader.load_state_dict(state);
    Indices seen;
    for (auto& batch : loader) {
      append(seen, indices_of(group.all_gather(batch.target)));
    }
    Indices expected = part(randperm(50, 100), 12, 50);
    append(expected, part(randperm(50, 100), 0, 10));
    EXPECT_EQ(seen, expected);

    auto uneven = prepare(Noise(5), group, {.even_batches = false});
    EXPECT_EQ(std::ssize(take(uneven)), uneven.size());
    EXPECT_EQ(uneven.state_dict().position, 5);
    EXPECT_TRUE(throws([&] { uneven.gather_for_metrics(torch::ones({1})); }, {"even_batches"}));

    torch::nn::Linear model(100, 100);
    GradientReducer reducer(*model, group);
    reducer.backward(*loader.steps(32).begin(),
                     [&](const Example&) { return model->weight.sum(); });
    // In the bucket, the 100 biases are padded to 128, so that the weights are aligned.
    EXPECT_EQ(reducer.bytes_sent(), 2 * 3 * 10'128 * 4 / 4);  // A ring all-reduce's.
  });
}

TEST(Ranks, AllHearOfADisagreementOrFailure) {
  on_ranks(3, [] {
    const Group group = cpu_group();
    const int64_t odd = group.rank() == 1 ? 1 : 0;
    EXPECT_TRUE(throws([&] { prepare(Noise(9), group, {.seed = 5 + odd}); },
                       {"seed", "5 on ranks 0, 2; 6 on rank 1"}));
    EXPECT_TRUE(throws([&] { prepare(Noise(9 + odd), group); }, {"size", "10 on rank 1"}));
    EXPECT_TRUE(throws([&] { prepare(Noise(9), group, {.batch_size = 1 + odd}); },
                       {"batch_size", "2 on rank 1"}));
    EXPECT_TRUE(
        throws([&] { odd == 1 ? group.barrier() : save_checkpoint(shared("file"), group, {}); },
               {"barrier on rank 1"}));
    EXPECT_TRUE(throws<std::runtime_error>([&] { save_checkpoint("/proc/none/file", group, {}); },
                                           {"cannot write", "rank 0"}));

    Trainer trainer(group);
    const auto failing = [&](const Example& batch) {
      return odd == 1 ? throw std::runtime_error("out of luck") : loss_of(trainer.model, batch);
    };
    EXPECT_TRUE(throws<std::runtime_error>(
        [&] { trainer.reducer.backward(*trainer.loader.steps(12).begin(), failing); },
        {"out of luck"}));
    trainer.train(1, 12);
    if (group.rank() == 0) {
      take(trainer.loader, 1);
    }
    EXPECT_TRUE(throws([&] { trainer.train(1); },
                       {"position 36) on rank 0", "position 24) on ranks 1, 2"}));
  });
}

TEST(Ranks, ADeadOrSilentPeerGivesAnError) {
  for (const bool dead : {true, false}) {
    on_ranks(2, [&] {
      const Group group = cpu_group(std::chrono::seconds(dead ? 120 : 10));
      if (group.rank() == 0) {
        EXPECT_TRUE(throws<std::runtime_error>([&] { group.barrier(); }, {"lost its peers"}));
        write_file(shared("noticed"), "");
      }
      while (!dead && !std::filesystem::exists(shared("noticed"))) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    });
    if (in_parent()) {
      EXPECT_TRUE(std::filesystem::remove(shared("noticed")));
    }
  }
  on_ranks(
      1,
      [] {
        EXPECT_TRUE(throws<std::runtime_error>([] { cpu_group(std::chrono::seconds(1)); },
                                               {"did not meet", "1000 ms"}));
      },
      [](int rank, int /*ranks*/) { return torchrun(rank, 2); });
}

/// Open MPI's variables, with `per_machine` ranks on each machine. It sets no MASTER_ADDR.
Launcher mpirun(int per_machine) {
  return [=](int rank, int ranks) {
    return std::vector{"OMPI_COMM_WORLD_RANK=" + std::to_string(rank),
                       "OMPI_COMM_WORLD_SIZE=" + std::to_string(ranks),
                       "OMPI_COMM_WORLD_LOCAL_RANK=" + std::to_string(rank % per_machine),
                       "OMPI_COMM_WORLD_LOCAL_SIZE=" + std::to_string(per_machine)};
  };
}

/// The variables of srun's tasks, with `per_machine` on each machine. It sets no MASTER_ADDR.
Launcher srun(int per_machine) {
  return [=](int rank, int ranks) {
    return std::vector<std::string>{"SLURM_JOB_ID=7",
                                    "SLURM_STEP_ID=0",
                                    "SLURM_PROCID=" + std::to_string(rank),
                                    "SLURM_NTASKS=" + std::to_string(ranks),
                                    "SLURM_STEP_NUM_NODES=" + std::to_string(ranks / per_machine),
                                    "SLURM_LOCALID=" + std::to_string(rank % per_machine)};
  };
}

void check_that_two_ranks_meet() {
  const Group group = cpu_group();
  EXPECT_EQ(indices_of(group.all_gather(torch::tensor(group.rank()))), range(2));
}

TEST(Ranks, ComeFromSlurmAndOpenMpi) {
  for (const auto& names : {std::pair("SLURM_PROCID=", "SLURM_NTASKS="),
                            {"OMPI_COMM_WORLD_RANK=", "OMPI_COMM_WORLD_SIZE="}}) {
    on_ranks(2, check_that_two_ranks_meet, [&](int rank, int ranks) {
      return std::vector<std::string>{names.first + std::to_string(rank),
                                      names.second + std::to_string(ranks),
                                      "MASTER_ADDR=127.0.0.1"};
    });
  }
  on_ranks(2, check_that_two_ranks_meet, [](int rank, int ranks) {
    std::vector<std::string> variables = srun(/*per_machine=*/1)(rank, ranks);
    variables.emplace_back("MASTER_ADDR=127.0.0.1");
    return variables;
  });
  on_ranks(
      1, [] { EXPECT_TRUE(throws([] { cpu_group(); }, {"RANK", "got 5"})); },
      [](int /*rank*/, int /*ranks*/) { return torchrun(5, 2); });
}

TEST(Ranks, OfMpirunOnOneMachineMeetWithoutAnAddress) {
  on_ranks(
      2,
      [] {
        ASSERT_EQ(std::getenv("MASTER_ADDR"), nullptr);
        check_that_two_ranks_meet();
      },
      mpirun(/*per_machine=*/2));
  // The error of a rank whose peer never comes tells which address the ranks use.
  on_ranks(
      1,
      [] {
        EXPECT_TRUE(throws<std::runtime_error>([] { cpu_group(std::chrono::seconds(1)); },
                                               {"did not meet its peers at 127.0.0.1:"}));
      },
      [](int rank, int /*ranks*/) { return mpirun(/*per_machine=*/2)(rank, 2); });
}

TEST(Ranks, NeedAnAddressOnlyOnSeveralMachines) {
  const auto check_the_error = [] {
    EXPECT_TRUE(throws([] { cpu_group(); }, {"2 ranks need MASTER_ADDR", "not set"}));
  };
  on_ranks(2, check_the_error, srun(/*per_machine=*/1));
  on_ranks(2, check_the_error, mpirun(/*per_machine=*/1));
  on_ranks(2, check_that_two_ranks_meet, srun(/*per_machine=*/2));
}

TEST(Ranks, ASlurmBatchScriptIsAGroupOfOne) {
  // sbatch gives the script the job's task count, but starts no step and so no other task.
  on_ranks(
      1,
      [] {
        const Group group = cpu_group();
        EXPECT_EQ(group.rank(), 0);
        EXPECT_EQ(group.size(), 1);
      },
      [](int /*rank*/, int /*ranks*/) {
        return std::vector<std::string>{"SLURM_JOB_ID=7", "SLURM_PROCID=0", "SLURM_NTASKS=4",
                                        "SLURM_LOCALID=0"};
      });
}

TEST(Ranks, NeedAGpuEach) {
  on_ranks(
      1,
      [] {
        EXPECT_TRUE(throws([] { Group::from_env({.device = torch::kCUDA}); },
                           {"GPU of its own", "99 local ranks"}));
      },
      [](int /*rank*/, int /*ranks*/) {
        return std::vector<std::string>{"WORLD_SIZE=1", "LOCAL_WORLD_SIZE=99"};
      });
}

TEST_F(Gpu, SumsAndMetricsOnOneRank) {
  on_ranks(1, [] {
    const DeterministicGuard guard({.threads = 1});
    const Group group = Group::from_env();
    EXPECT_TRUE(group.device().is_cuda());
    check_known_sums(group);
    check_metrics(group);
    EXPECT_EQ(undisturbed(group, 9), undisturbed(group, 9));
  });
}

TEST_F(Gpu, NcclGivesTheWeightsOfOneRank) {
  if (torch::cuda::device_count() < 2) {
    GTEST_SKIP() << "NCCL needs a GPU for each of two ranks";
  }
  on_ranks(2, [] {
    const DeterministicGuard guard({.threads = 1});
    const Group group = Group::from_env();
    check_known_sums(group);
    check_metrics(group);
    EXPECT_EQ(undisturbed(group, 9), undisturbed(Group(group.device()), 9));
  });
}

}  // namespace
}  // namespace samestep
