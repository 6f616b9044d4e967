// The reducer's forms, and the state that a forward pass writes.
#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

namespace nn = torch::nn;

auto noise_loader(const Group& group, int64_t size = 22, int64_t batch_size = 2) {
  return prepare(Noise(size), group, {.batch_size = batch_size, .shuffle = true, .seed = 1});
}

/// Two towers and a temperature under a contrastive loss.
struct Clip {
  explicit Clip(const Group& group)
      : left(make_model()), right(6, 3), reducer({left, right, scale}, group) {}

  std::vector<torch::Tensor> parameters() const {
    std::vector<torch::Tensor> all = left->parameters();
    all.insert(all.end(), {right->weight, right->bias, scale});
    return all;
  }
  auto encode(const Example& batch) {
    return std::pair(left->forward(batch.data), right(batch.data));
  }
  torch::Tensor loss(const torch::Tensor& a, const torch::Tensor& b) const {
    return torch::cross_entropy_loss(a.mm(b.t()) * scale.exp(), torch::arange(a.size(0))) +
           right->weight.square().sum();
  }
  torch::Tensor step(const Step<Example>& own) {
    return reducer.backward_joint(
        own, [&](const Example& batch) { return encode(batch); },
        [&](const auto& a, const auto& b) { return loss(a, b); });
  }

  nn::Sequential left;
  nn::Linear right;
  torch::Tensor scale = torch::full({}, 0.5, torch::requires_grad());
  GradientReducer reducer;
};

std::string train_clip(const Group& group, int64_t global_batch) {
  Clip clip(group);
  torch::optim::SGD optimizer(clip.parameters(), 0.1);
  std::string history;
  for (auto& step : noise_loader(group).steps(global_batch)) {
    history += std::to_string(digest(clip.step(step)));
    history += std::to_string(digest(clip_grad_norm_(clip.parameters(), 0.5)));
    optimizer.step();
  }
  return history + digest_of(*clip.left) + std::to_string(digest(clip.scale));
}

std::string train_gan(const Group& group) {
  auto maker = make_model(0);
  nn::Sequential judge(nn::Linear(3, 4), nn::BatchNorm1d(4), nn::Linear(4, 1));
  GradientReducer of_maker(*maker, group);
  GradientReducer of_judge(*judge, group);
  torch::optim::SGD maker_sgd(maker->parameters(), 0.1);
  torch::optim::SGD judge_sgd(judge->parameters(), 0.1);
  const auto score = [&](const Example& /*batch*/) {
    return judge->forward(maker->forward(torch::randn({4, 6}))).sigmoid().mean();
  };
  for (auto& step : noise_loader(group).steps(10)) {
    of_judge.backward(step, score);
    auto sum = of_maker.accumulate(step, {.draw = 1});
    for (auto& batch : sum) {
      sum.backward(-score(batch));
    }
    sum.finish();
    judge_sgd.step();
    maker_sgd.step();
  }
  return digest_of(*maker) + digest_of(*judge);
}

/// Renormalizes a parameter, and appends to a buffer, in its forward pass.
struct Writer : nn::Module {
  torch::Tensor forward(const Example& batch) {
    bank.set_data(torch::cat({bank, batch.data[0]}));
    return table(batch.target).sum() * bank.mean();
  }
  nn::Embedding table =
      register_module("table", nn::Embedding(nn::EmbeddingOptions(22, 8).max_norm(1)));
  torch::Tensor bank = register_buffer("bank", torch::zeros({0}));
};

std::string train_writer(const Group& group, const std::filesystem::path& save_to = {}) {
  torch::manual_seed(0);
  Writer model;
  GradientReducer reducer(model, group);
  torch::optim::SGD optimizer(model.parameters(), 0.5);
  for (auto& step : noise_loader(group).steps(10)) {
    reducer.backward(step, [&](const Example& batch) { return model.forward(batch); });
    optimizer.step();
  }
  EXPECT_EQ(model.bank.numel(), 3 * 6);
  if (!save_to.empty()) {
    save_checkpoint(save_to, group, {{"model", &model}});
  }
  return digest_of(model);
}

TEST(Reducer, SeveralModelsAndJointLossesDoNotDependOnRanks) {
  const DeterministicGuard guard({.threads = 1});
  for (const int ranks : {2, 3}) {
    on_ranks(ranks, [] {
      const Group group = cpu_group();
      const Warnings warnings;
      for (const int64_t global_batch : {2, 10}) {
        EXPECT_EQ(train_clip(group, global_batch), train_clip(Group(), global_batch));
      }
      EXPECT_EQ(train_gan(group), train_gan(Group()));
      EXPECT_EQ(train_writer(group), train_writer(Group()));
      EXPECT_EQ(warnings.text, "");
    });
  }
}

TEST(Reducer, AJointLossAgreesWithAutograd) {
  Clip clip{Group()};
  clip.left->eval();
  const auto [a, b] = clip.encode(*noise_loader(Group(), 22, 22).begin());
  const torch::Tensor whole = clip.loss(a, b);
  const auto expected = torch::autograd::grad({whole}, clip.parameters());
  EXPECT_TRUE(clip.step(*noise_loader(Group(), 22, 4).steps(24).begin()).allclose(whole));
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(clip.parameters()[i].grad().allclose(expected[i], 1e-4, 1e-6)) << i;
  }
}

TEST(Reducer, ABufferThatHasGrownLoadsIntoANewModel) {
  const Folder folder;
  const std::string saved = train_writer(Group(), folder / "file");
  Writer model;
  load_checkpoint(folder / "file", Group(), {{"model", &model}});
  EXPECT_EQ(digest_of(model), saved);
}

TEST(Reducer, GivesMetricsAndDraws) {
  nn::Linear model(1, 1);
  GradientReducer reducer(*model, Group());
  const auto step = *prepare(Noise(3), Group()).steps(3).begin();
  std::set<double> draws;
  const auto scores = [&](const Example& batch) {
    draws.insert(torch::rand({}).item<double>());
    return Metrics{
        {"loss", model->bias.sum()}, {"weight", batch.target + 1}, {"index", batch.target}};
  };
  const Metrics out = reducer.backward(step, scores);
  EXPECT_EQ(out.at("weight").item<double>(), 6);
  EXPECT_EQ(out.at("index").item<float>(), 8.0F / 6);
  reducer.backward(step, scores);
  EXPECT_EQ(draws.size(), 3);
  reducer.backward(step, scores, {.draw = 1});
  EXPECT_EQ(draws.size(), 6);
  EXPECT_TRUE(throws([&] { GradientReducer({model, model->bias * 2}, Group()); }, {"computed"}));
}

TEST(Reducer, AStateRepeatsAStepThatWasLeft) {
  auto model = make_model();
  const std::string before = digest_of(*model);
  GradientReducer reducer(*model, Group());
  auto loader = noise_loader(Group());
  const auto step = *loader.steps(4).begin();
  {
    auto sum = reducer.accumulate(step);
    sum.backward(loss_of(model, *sum.begin()));
  }
  EXPECT_EQ(digest_of(*model), before);
  EXPECT_EQ(loader.state_dict().position, 0);
  reducer.backward(step, [&](const Example& batch) { return loss_of(model, batch); });
  EXPECT_EQ(loader.state_dict().position, 4);
}

struct Unreadable : torch::data::Dataset<Unreadable, std::optional<float>> {
  std::optional<float> get(size_t index) override {
    return index == 3 ? std::nullopt : std::optional(1.0F);
  }
  std::optional<size_t> size() const override { return 8; }
};

TEST(Reducer, RefusesWeightsThatAreWrong) {
  nn::Linear model(1, 1);
  GradientReducer reducer(*model, Group());
  auto holes = prepare(Unreadable(), Group(), {.batch_size = 2});
  reducer.backward(*holes.steps(8).begin(), [&](auto&) { return std::pair(model->bias.sum(), 1); });
  const auto without_weight = [&](auto&) { return model->bias.sum(); };
  EXPECT_TRUE(throws([&] { reducer.backward(*holes.steps(8).begin(), without_weight); },
                     {"None or empty"}));
  const auto accuracy = [&](const Example& batch) {
    return std::pair(model->bias.sum(), batch.target[0] / 22.0);
  };
  EXPECT_TRUE(throws([&] { reducer.backward(*noise_loader(Group()).steps(8).begin(), accuracy); },
                     {"accuracies"}));
}

// Row: C++: a buffer that a forward pass registers
TEST(Reducer, RefusesANewBuffer) {
  nn::Linear model(1, 1);
  GradientReducer reducer(*model, Group());
  const auto registers = [&](auto&) {
    return model->bias.sum() * model->register_buffer("late", torch::ones({}));
  };
  EXPECT_TRUE(throws([&] { reducer.backward(*noise_loader(Group()).steps(2).begin(), registers); },
                     {"added a buffer"}));
}

TEST(Reducer, RefusesATrainedTensorOutsideItAndRanksThatDrift) {
  on_ranks(2, [] {
    const Group group = cpu_group();
    const auto train = [&](double rate, double drift) {
      auto model = make_model();
      const torch::Tensor scale = torch::ones({}, torch::requires_grad());
      torch::optim::SGD optimizer({scale}, rate);
      GradientReducer reducer(*model, group);
      for (auto& step : noise_loader(group).steps(4)) {
        reducer.backward(step, [&](const Example& batch) { return loss_of(model, batch) * scale; });
        optimizer.step();
        model->parameters()[1].data().add_(group.rank() == 0 ? 0 : drift);
      }
    };
    train(0, 0);
    EXPECT_TRUE(throws([&] { train(0, 1e-3); }, {"0.bias"}));
    EXPECT_TRUE(throws([&] { train(0.1, 0); }, {"belongs to no reducer"}));
  });
}

/// Returns what a buffer holds after an epoch in which each micro-batch adds its indices to it.
double total_of_indices(const Group& group, const ReducerOptions& options) {
  nn::Linear model(6, 1);
  const torch::Tensor total = model->register_buffer("total", torch::zeros({}));
  GradientReducer reducer({model}, group, options);
  for (auto& step : noise_loader(group).steps(6)) {
    reducer.backward(step, [&](const Example& batch) {
      total.add_(batch.target.sum());
      return model(batch.data).mean();
    });
  }
  return total.item<double>();
}

TEST(Reducer, CombinesOrRefusesABufferThatIsAddedTo) {
  on_ranks(2, [] {
    for (const Group& group : {cpu_group(), Group()}) {
      EXPECT_EQ(total_of_indices(group, {.combine = {{"*.total", "sum"}}}), 21 * 22 / 2);
      EXPECT_TRUE(throws([&] { total_of_indices(group, {}); }, {"total", "combine"}));
      EXPECT_LT(total_of_indices(group, {.check = false}), 21 * 22 / 2);
    }
  });
}

TEST(Reducer, TrainsUnderAGuardUntilThePassEnds) {
  const int before = at::get_num_threads();
  at::set_num_threads(2);
  auto model = make_model();
  GradientReducer reducer(*model, Group());
  auto loader = noise_loader(Group());
  for (auto& step : loader.steps(12)) {
    reducer.backward(step, [&](const Example& batch) { return loss_of(model, batch); });
    EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
    EXPECT_EQ(at::get_num_threads(), 2);
  }
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  EXPECT_EQ(at::get_num_threads(), 2);
  at::set_num_threads(before);
}

TEST(Clipping, AgreesWithLibTorch) {
  auto ours = make_model();
  auto theirs = make_model();
  for (auto* model : {&ours, &theirs}) {
    torch::manual_seed(0);
    (*model)->forward(torch::randn({5, 6})).square().sum().backward();
  }
  const double norm = nn::utils::clip_grad_norm_(theirs->parameters(), 0.1);
  EXPECT_NEAR(clip_grad_norm_(ours->parameters(), 0.1).item<double>(), norm, norm * 1e-6);
  EXPECT_TRUE(ours->parameters()[0].grad().allclose(theirs->parameters()[0].grad()));
}

TEST(Checkpoint, AnExpandedBufferThatDiffersChangesNothing) {
  const Folder folder;
  std::array models{nn::Linear(2, 2), nn::Linear(2, 2)};
  models[0]->register_buffer("wide", torch::zeros({1}).expand({3}));
  models[1]->register_buffer("wide", torch::ones({1}).expand({3}));
  const std::string before = digest_of(*models[1]);
  save_checkpoint(folder / "file", Group(), {{"model", models[0].get()}});
  EXPECT_TRUE(
      throws([&] { load_checkpoint(folder / "file", Group(), {{"model", models[1].get()}}); },
             {"model.wide", "expanded"}));
  EXPECT_EQ(digest_of(*models[1]), before);
}

}  // namespace
}  // namespace samestep
