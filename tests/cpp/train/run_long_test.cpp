// The Checkpointer and spot checks. Python's tests send real signals to long_run.cpp.
#include <csignal>

#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

Objects all_of(Trainer& trainer) {
  return {{"model", trainer.model.get()},
          {"optimizer", &trainer.optimizer},
          {"loader", &trainer.loader}};
}

/// Trains until the run has made so many steps. With `finishes` off, it ends as by an exception.
std::string run_until(const std::filesystem::path& folder, const Group& group, int64_t steps,
                      bool finishes = true, const CheckpointerOptions& options = {.every = 2}) {
  Trainer trainer(group);
  Checkpointer run(folder, group, all_of(trainer), options);
  while (run.steps() < steps) {
    trainer.train(1);
    run.step();
  }
  if (finishes) {
    run.finish();
  }
  return digest_of(*trainer.model);
}

std::string checkpoints_in(const std::filesystem::path& folder) {
  std::set<std::string> steps;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".samestep") {
      steps.insert(entry.path().stem().string().substr(12));
    }
  }
  return c10::Join(" ", steps);
}

TEST(Checkpointer, ResumesOnOtherRanksAndKeepsTheNewest) {
  on_ranks(2, [] { run_until(shared("run"), cpu_group(), 5, /*finishes=*/false); });
  if (in_parent()) {
    EXPECT_EQ(checkpoints_in(shared("run")), "02 04");
    testing::internal::CaptureStderr();
    EXPECT_EQ(run_until(shared("run"), Group(), 9), run_until(shared("whole"), Group(), 9));
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_NE(log.find("step-000000004.samestep is verified"), std::string::npos) << log;
    EXPECT_NE(log.find("samestep: resumed from "), std::string::npos) << log;
    EXPECT_NE(log.find("step-000000009.samestep ("), std::string::npos) << log;
    EXPECT_EQ(checkpoints_in(shared("run")), "06 08 09");
  }
}

TEST(Checkpointer, PassesOverADamagedCheckpoint) {
  const Folder folder;
  run_until(folder / "run", Group(), 4);
  std::filesystem::resize_file(folder / "run/step-000000004.samestep", 50);
  const Warnings warnings;
  EXPECT_EQ(run_until(folder / "run", Group(), 3, true, {.every = 9, .keep = 1}),
            run_until(folder / "whole", Group(), 3));
  EXPECT_NE(warnings.text.find("passed over"), std::string::npos);
  EXPECT_EQ(checkpoints_in(folder / "run"), "03 04");
  std::filesystem::remove(folder / "run/step-000000003.samestep");
  EXPECT_TRUE(throws([&] { run_until(folder / "run", Group(), 3); }, {"is whole"}));
}

TEST(Checkpointer, AFailedWriteThrowsOnAllRanks) {
  on_ranks(2, [] {
    std::filesystem::create_directories(shared("run/step-000000004.samestep.partial"));
    EXPECT_TRUE(throws<std::runtime_error>(
        [] { run_until(shared("run"), cpu_group(), 9, true, {.every = 2, .keep = 1}); },
        {"cannot write", "step-000000004"}));
    EXPECT_EQ(checkpoints_in(shared("run")), "02");
  });
}

TEST(Checkpointer, ASignalOrTheClockAsksForASave) {
  const Folder folder;
  Trainer trainer{Group()};
  Checkpointer run(folder / "run", Group(), all_of(trainer), {.every = std::chrono::seconds(1)});
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  run.step();
  run.step();
  ASSERT_EQ(std::raise(SIGUSR1), 0);
  try {
    run.step();
    FAIL() << "nothing was thrown";
  } catch (const Preempted& preempted) {
    EXPECT_EQ(preempted.status, 128 + SIGUSR1);
  }
  EXPECT_EQ(checkpoints_in(folder / "run"), "01 03");
}

TEST(Checkpointer, RefusesALoaderThatItWouldNotSave) {
  on_ranks(2, [] {
    Trainer trainer(cpu_group());
    Objects objects = all_of(trainer);
    objects.erase("loader");
    Checkpointer run(shared("run"), cpu_group(), objects, {.every = 1});
    trainer.train(1);
    EXPECT_TRUE(throws([&] { run.step(); }, {"a loader that is not among its objects"}));
    EXPECT_EQ(checkpoints_in(shared("run")), "");
  });
}

TEST(Checkpointer, RefusesParametersThatItWouldNotSave) {
  const Folder folder;
  Trainer trainer{Group()};
  Objects objects = all_of(trainer);
  objects.erase("model");
  Checkpointer(folder / "unchecked", Group(), objects, {.check = false}).save();
  EXPECT_EQ(checkpoints_in(folder / "unchecked"), "00");
  Checkpointer run(folder / "run", Group(), objects);
  EXPECT_TRUE(throws([&] { run.step(); }, {"a model or a parameter", "in optimizer"}));
}

/// Saves copies of a trainer's weights, and the state of its loader.
struct Holder : Saveable {
  explicit Holder(Trainer& held) : trainer(&held) {}
  Values state_dict() const override {
    Values values{{"loader", trainer->loader.state_dict().to_json()}};
    for (const auto& parameter : trainer->model->named_parameters()) {
      values[parameter.key()] = parameter.value().detach().clone();
    }
    return values;
  }
  void load_state_dict(const Values& /*values*/) override {}
  Trainer* trainer;
};

TEST(Checkpointer, AcceptsWhatAnObjectOfTheCallersSaves) {
  const Folder folder;
  Trainer trainer{Group()};
  Holder holder(trainer);
  const Objects objects{{"all", &holder}, {"optimizer", &trainer.optimizer}};
  {
    Checkpointer run(folder / "run", Group(), objects, {.every = 1});
    trainer.train(1);
    run.step();
  }
  const at::Tensor drawn = torch::rand({4});
  const Checkpointer resumed(folder / "run", Group(), objects);
  EXPECT_EQ(resumed.steps(), 1);
  EXPECT_TRUE(torch::rand({4}).equal(drawn));
}

TEST(Checkpointer, GoesOnWithAnObjectThatWasAddedLater) {
  const Folder folder;
  run_until(folder / "run", Group(), 2);
  Trainer trainer{Group()};
  Trainer later{Group()};
  Objects objects = all_of(trainer);
  objects["second loader"] = &later.loader;
  const Warnings warnings;
  EXPECT_EQ(Checkpointer(folder / "run", Group(), objects).steps(), 2);
  EXPECT_NE(warnings.text.find("has no [second loader]"), std::string::npos);
  objects.erase("loader");
  EXPECT_TRUE(throws([&] { const Checkpointer run(folder / "run", Group(), objects); },
                     {"no object named second loader"}));
}

TEST(Checkpointer, RefusesBadArguments) {
  const auto make = [](const char* folder, const CheckpointerOptions& options) {
    return [=] { const Checkpointer run(folder, Group(), {}, options); };
  };
  EXPECT_TRUE(throws(make("run", {.every = 0}), {"every must be above 0"}));
  EXPECT_TRUE(throws(make("run", {.keep = 0}), {"keep"}));
  EXPECT_TRUE(throws(make("s3://bucket/run", {}), {"URL"}));
}

/// A batch that lists its members, and one that shows only its tensors.
struct Listed {
  auto tie_members() { return std::tie(examples, factors); }
  std::vector<Example> examples;
  std::map<std::string, std::optional<float>> factors;
};
struct Opaque {
  void for_each_tensor(const std::function<void(torch::Tensor&)>& visit) {
    visit(examples[0].data);
  }
  std::vector<Example> examples;
  std::map<std::string, std::optional<float>> factors;
  /// With this it claims to be copyable, but a copy would not compile.
  std::vector<std::unique_ptr<int>> owned = {};
};

/// Trains with a micro-batch for each rank. The rank `where` is wrong in these calls, from 0.
template <typename Batch>
std::string checked_run(const Group& group, double share, int64_t where = 0,
                        const Indices& faults = {}, int64_t* calls = nullptr) {
  auto model = make_model();
  GradientReducer reducer({model}, group, {.spot_check = share});
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  int64_t call = 0;
  const auto loss = [&](Batch& batch) {
    const bool wrong = std::ranges::count(faults, call++) > 0 && group.rank() == where;
    batch.examples[0].data.mul_(batch.factors.at("own").value());
    return loss_of(model, batch.examples[0]) * (wrong ? 1.0001 : 1);
  };
  auto loader = prepare(Noise(12 * group.size()), group, {.batch_size = 4});
  for (auto& given : loader.steps(4 * group.size())) {
    const float factor = 2 + static_cast<float>(group.rank());
    Step<Batch> step{given, {}};
    step.batches.push_back(Batch{given.batches, {{"own", factor}, {"none", std::nullopt}}});
    reducer.backward(step, loss);
    optimizer.step();
  }
  if (calls != nullptr) {
    *calls = call;
  }
  return digest_of(*model);
}

TEST(Reducer, ASpotCheckNamesTheRankAndUndoesItsFault) {
  on_ranks(3, [] {
    const Group group = cpu_group();
    const std::string healthy = checked_run<Listed>(group, 0);
    EXPECT_NE(checked_run<Listed>(group, 0, 0, {0}), healthy);
    Warnings warnings;
    int64_t calls = 0;
    EXPECT_EQ(checked_run<Listed>(group, 1, 0, {}, &calls), healthy);
    EXPECT_EQ(calls, 4);
    EXPECT_EQ(checked_run<Opaque>(group, 1), healthy);
    EXPECT_EQ(warnings.text, "");
    // Only a batch that can travel is repeated by rank 1 in the first step.
    EXPECT_EQ(checked_run<Listed>(group, 1, 1, {1}), healthy);
    EXPECT_NE(std::exchange(warnings.text, "").find("that rank 1 (host "), std::string::npos);
    EXPECT_EQ(checked_run<Opaque>(group, 1, 0, {0}), healthy);
    EXPECT_NE(warnings.text.find("that rank 0 (host "), std::string::npos);
    EXPECT_TRUE(throws<std::runtime_error>([&] { checked_run<Listed>(group, 1, 0, range(99)); },
                                           {"backward: rank 0 (host ", "wrongly twice"}));
  });
}

TEST(Reducer, SpotChecksServeOwnLoopsAndJointSteps) {
  const auto weights = [](bool joint, double share, int64_t fault) {
    auto model = make_model();
    GradientReducer reducer({model}, Group(), {.spot_check = share});
    int64_t call = 0;
    const auto encode = [&](const Example& batch) {
      return model->forward(batch.data) * (call++ == fault ? 1.0001 : 1);
    };
    auto loader = prepare(Noise(8), Group(), {.batch_size = 4});
    const auto step = *loader.steps(8).begin();
    if (joint) {
      reducer.backward_joint(step, encode, [](const auto& all) { return all.mm(all.t()).mean(); });
    } else {
      auto sum = reducer.accumulate(step);
      for (const auto& batch : sum) {
        sum.backward(encode(batch).square().mean());
      }
      sum.finish();
    }
    return digest(model->parameters()[0].grad());
  };
  for (const bool joint : {false, true}) {
    const Warnings warnings;
    EXPECT_EQ(weights(joint, 1, -1), weights(joint, 0, -1));
    EXPECT_EQ(warnings.text, "");
    EXPECT_EQ(weights(joint, 1, 0), weights(joint, 0, -1));
    EXPECT_NE(warnings.text.find("spot check"), std::string::npos);
  }
  EXPECT_TRUE(throws([&] { weights(false, 1.5, -1); }, {"spot_check must be from 0 to 1"}));
}

}  // namespace
}  // namespace samestep
