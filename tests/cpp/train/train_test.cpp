// The reducer and checkpoints on one rank.
#include <sys/resource.h>

#include <csignal>

#include "fixtures.h"

namespace samestep {
namespace {

Step<Example> first_step(int64_t size, int64_t batch_size) {
  return *prepare(Noise(size), Group(), {.batch_size = batch_size, .seed = 0})
              .steps(batch_size * 8)
              .begin();
}

TEST(Reducer, GivesTheGradientOfOneBigBatch) {
  torch::nn::Linear model(6, 3);
  GradientReducer reducer(*model, Group());
  const auto loss = [&](const Example& batch) {
    return torch::cross_entropy_loss(model(batch.data), batch.target % 3);
  };
  const torch::Tensor whole = loss(first_step(23, 23).batches[0]);
  const torch::Tensor expected = torch::autograd::grad({whole}, {model->weight})[0];
  model->weight.mutable_grad() = torch::ones_like(expected);
  EXPECT_TRUE(reducer.backward(first_step(23, 4), loss).allclose(whole));
  EXPECT_TRUE(model->weight.grad().allclose(expected, 1e-5, 1e-7));
}

TEST(Reducer, LeavesGradientsThatAnOptimizerCanZero) {
  Trainer plain{Group()};
  Trainer zeroing{Group()};
  for (const bool set_to_none : {false, true, false}) {
    plain.train(1);
    zeroing.train(1);
    zeroing.optimizer.zero_grad(set_to_none);
  }
  EXPECT_EQ(digest_of(*zeroing.model), digest_of(*plain.model));
}

TEST(Reducer, HandlesTiedFrozenUnusedAndWeightlessCases) {
  torch::nn::Module model;
  const torch::Tensor tied = model.register_parameter("a", torch::ones({2}));
  model.register_parameter("b", tied);
  const torch::Tensor frozen = model.register_parameter("frozen", torch::ones({2}), false);
  const torch::Tensor unused = model.register_parameter("unused", torch::ones({2}));
  const torch::Tensor rare = model.register_parameter("rare", torch::ones({2}, torch::kBFloat16));
  GradientReducer reducer(model, Group());
  const torch::Tensor loss = reducer.backward(first_step(3, 1), [&](const Example& batch) {
    const auto index = batch.target.item<int64_t>();
    const torch::Tensor sum = (tied * tied * frozen).sum();
    if (index == 0) {
      return std::pair((sum + unused.sum()) * NAN, 0);
    }
    return index == 1 ? std::pair(sum + rare.sum(), 1) : std::pair(sum, 3);
  });
  EXPECT_EQ(loss.item<double>(), 2.5);
  EXPECT_TRUE(tied.grad().equal(torch::full({2}, 2.0)));
  EXPECT_TRUE(rare.grad().equal(torch::full({2}, 0.25, torch::kBFloat16)));
  EXPECT_FALSE(frozen.grad().defined() || unused.grad().defined());
}

TEST(Reducer, KeepsTheFirstBuffersAndTheCallersGenerator) {
  auto model = make_model();
  auto alone = make_model();
  GradientReducer reducer(*model, Group());
  const Step<Example> step = first_step(12, 4);
  {
    const DeterministicGuard as_in_training;
    loss_of(alone, step.batches[0]);
  }
  const torch::Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  std::set<double> draws;
  reducer.backward(step, [&](const Example& batch) {
    EXPECT_EQ(model->buffers()[2].item<int64_t>(), 0);
    draws.insert(torch::rand({}).item<double>());
    return loss_of(model, batch);
  });
  EXPECT_EQ(draws.size(), 3);
  EXPECT_EQ(digest_of(*model), digest_of(*alone));
  EXPECT_TRUE(throws(
      [&] {
        reducer.backward(step, [&](const Example& batch) { return model->forward(batch.data); });
      },
      {"float32[4,3]", "mean"}));
  EXPECT_TRUE(throws(
      [&] {
        reducer.backward(
            step, [&](const Example& batch) { return std::pair(loss_of(model, batch), -1); });
      },
      {"weight", "-1"}));
  EXPECT_EQ(digest_of(*model), digest_of(*alone));
  EXPECT_TRUE(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

template <typename Optimizer, typename Options>
void check_resume(const Options& options) {
  const Folder folder;
  const Example batch = first_step(8, 8).batches[0];
  std::array models{make_model(0), make_model(1)};
  Optimizer first(models[0]->parameters(), options);
  Optimizer second(models[1]->parameters(), Options(123));
  const auto step = [&](torch::nn::Sequential& model, Optimizer& optimizer) {
    torch::manual_seed(0);
    optimizer.step([&] {
      optimizer.zero_grad();
      torch::Tensor loss = loss_of(model, batch);
      loss.backward();
      return loss;
    });
  };
  step(models[0], first);
  save_checkpoint(folder / "file", Group(), {{"model", models[0].get()}, {"optimizer", &first}});
  load_checkpoint(folder / "file", Group(), {{"model", models[1].get()}, {"optimizer", &second}});
  for (int i = 0; i < 2; ++i) {
    step(models[0], first);
    step(models[1], second);
  }
  EXPECT_EQ(digest_of(*models[0]), digest_of(*models[1])) << typeid(Optimizer).name();
}

TEST(Checkpoint, HoldsEveryOptimizer) {
  namespace optim = torch::optim;
  check_resume<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true).weight_decay(0.01));
  check_resume<optim::SGD>(optim::SGDOptions(0.1));
  check_resume<optim::Adam>(optim::AdamOptions(0.1).betas({0.8, 0.9}).amsgrad(true).eps(1e-3));
  check_resume<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.5));
  check_resume<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1));
  check_resume<optim::RMSprop>(optim::RMSpropOptions(0.1).centered(true).momentum(0.5).alpha(0.5));
  check_resume<optim::LBFGS>(optim::LBFGSOptions(0.1).max_iter(3).line_search_fn("strong_wolfe"));
}

TEST(Checkpoint, GivesAnOptimizersStateTheStridesOfItsParameter) {
  const Folder folder;
  const torch::Tensor weight = torch::ones({2, 3}).t().requires_grad_();
  torch::optim::Adam saved({weight});
  torch::optim::Adam loaded({weight});
  weight.sum().backward();
  saved.step();
  save_checkpoint(folder / "file", Group(), {{"optimizer", &saved}});
  load_checkpoint(folder / "file", Group(), {{"optimizer", &loaded}});
  auto& state = dynamic_cast<torch::optim::AdamParamState&>(*loaded.state().begin()->second);
  EXPECT_EQ(state.exp_avg().strides(), weight.strides());
}

TEST(Checkpoint, HoldsPlainValues) {
  const Folder folder;
  const torch::Tensor tensor = torch::randn({3, 2}).to(torch::kBFloat16).t();
  save_checkpoint(folder / "new" / "file", Group(), {},
                  {{"i", INT64_MIN},
                   {"f", 0.1},
                   {"inf", -HUGE_VAL},
                   {"b", true},
                   {"s", "é\n\""},
                   {"t", tensor}});
  const Values values = load_checkpoint(folder / "new" / "file", Group(), {});
  EXPECT_EQ(std::get<int64_t>(values.at("i")), INT64_MIN);
  EXPECT_EQ(std::get<double>(values.at("f")), 0.1);
  EXPECT_EQ(std::get<double>(values.at("inf")), -HUGE_VAL);
  EXPECT_TRUE(std::get<bool>(values.at("b")));
  EXPECT_EQ(std::get<std::string>(values.at("s")), "é\n\"");
  EXPECT_TRUE(std::get<torch::Tensor>(values.at("t")).equal(tensor));
}

TEST(Checkpoint, OneThatDoesNotFitChangesNothing) {
  const Folder folder;
  Trainer saved{Group()};
  saved.train(2);
  save_checkpoint(folder / "file", *saved.model, saved.optimizer, saved.loader);
  Trainer other(Group(), 0, 60);
  const std::string before = digest_of(*other.model);
  torch::optim::SGD sgd(other.model->parameters(), 0.1);
  torch::nn::Sequential wider(torch::nn::Linear(6, 10));
  EXPECT_TRUE(
      throws([&] { load_checkpoint(folder / "file", *other.model, other.optimizer, other.loader); },
             {"size", "59", "60"}));
  EXPECT_TRUE(throws([&] { load_checkpoint(folder / "file", *other.model, sgd, saved.loader); },
                     {"Adam", "SGD"}));
  EXPECT_TRUE(throws([&] { load_checkpoint(folder / "file", Group(), {{"model", wider.get()}}); },
                     {"0.bias", "(9)", "(10)"}));
  EXPECT_TRUE(throws([&] { load_checkpoint(folder / "file", Group(), {{"ema", wider.get()}}); },
                     {"no object named ema"}));
  EXPECT_TRUE(throws<std::runtime_error>([&] { load_checkpoint(folder / "none", Group(), {}); },
                                         {"No such file"}));
  torch::save(other.model, folder / "archive");
  EXPECT_TRUE(throws([&] { load_checkpoint(folder / "archive", Group(), {}); },
                     {"no samestep checkpoint"}));
  EXPECT_EQ(digest_of(*other.model), before);
  EXPECT_TRUE(other.optimizer.state().empty());
}

TEST(Checkpoint, AFullDiskLeavesTheLastOneWhole) {
  const Folder folder;
  save_checkpoint(folder / "file", Group(), {}, {{"step", 1}});
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{.rlim_cur = 4096, .rlim_max = before.rlim_max};
  ASSERT_NE(std::signal(SIGXFSZ, SIG_IGN), SIG_ERR);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto outcome = throws<std::runtime_error>(
      [&] { save_checkpoint(folder / "file", Group(), {}, {{"step", torch::ones({9999})}}); },
      {"cannot write", "unchanged"});
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(outcome);
  EXPECT_EQ(std::get<int64_t>(load_checkpoint(folder / "file", Group(), {}).at("step")), 1);
}

TEST(Checkpoint, WarnsWhenThePromiseNoLongerHolds) {
  const Folder folder;
  const DeterministicGuard one({.threads = 1, .portable = false});
  Trainer trainer{Group()};
  trainer.train(1);
  save_checkpoint(folder / "file", *trainer.model, trainer.optimizer, trainer.loader);
  const Warnings warnings;
  load_checkpoint(folder / "file", *trainer.model, trainer.optimizer, trainer.loader);
  trainer.train(1);
  EXPECT_EQ(warnings.text, "");
  const DeterministicGuard two({.threads = 2});
  load_checkpoint(folder / "file", *trainer.model, trainer.optimizer, trainer.loader);
  trainer.train(1, 8);
  EXPECT_NE(warnings.text.find("threads is 1, and this run's is 2"), std::string::npos);
  EXPECT_NE(warnings.text.find("global batch is 28, and this run's is 8"), std::string::npos);
}

// Whole numbers and halves only, so that every platform gets the same bits.
TEST(FormatVersion1, TheCheckpointContinues) {
  torch::nn::Module model;
  const torch::Tensor weight = model.register_parameter("weight", torch::zeros({2}));
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(1).momentum(0.5));
  auto loader = prepare(Noise(12), Group(), {.batch_size = 2, .shuffle = true, .seed = 7});
  GradientReducer reducer(model, Group());
  const Warnings of_another_platform;
  const Values values = load_checkpoint("tests/data/v1/cpp.samestep", model, optimizer, loader);
  EXPECT_EQ(std::get<int64_t>(values.at("steps")), 1);
  for (auto& step : loader.steps(4)) {
    reducer.backward(step,
                     [&](const Example& batch) { return (weight.sum() * batch.target).mean(); });
    optimizer.step();
  }
  double momentum = 0;
  double expected = 0;
  for (int64_t position = 0; position < 12; position += 4) {
    const Indices batch = part(randperm(12, 7), position, position + 4);
    momentum = (momentum / 2) + (std::accumulate(batch.begin(), batch.end(), 0.0) / 4);
    expected -= momentum;
  }
  EXPECT_EQ(weight[1].item<double>(), expected);
}

TEST(FormatVersion1, TheStateContinues) {
  auto loader = prepare(Noise(24), Group(), {.batch_size = 5, .shuffle = true});
  loader.load_state_dict(State::from_json(read_file("tests/data/v1/state-torch.json")));
  EXPECT_EQ(take(loader), part(randperm(24, 7 + 1), 8, 24));
}

}  // namespace
}  // namespace samestep
