// Schedulers, the caller's own objects and TorchScript modules, in checkpoints and in the reducer.
#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

namespace optim = torch::optim;

struct HalvesLate : optim::LRScheduler {
  explicit HalvesLate(optim::Optimizer& optimizer) : LRScheduler(optimizer) {}
  double rate = 1;

 protected:
  std::vector<double> get_lrs() override { return {step_count_ < 4 ? 1 : (rate /= 2)}; }
};

struct SavedHalvesLate : HalvesLate, Saveable {
  using HalvesLate::HalvesLate;
  Values state_dict() const override { return {{"rate", rate}}; }
  void load_state_dict(const Values& state) override { rate = std::get<double>(state.at("rate")); }
};

/// Compares the rates of a run with those of runs that resume after each of its steps.
template <typename Scheduler, typename... Arguments>
void check_rates(Arguments... arguments) {
  const Folder folder;
  const auto rates = [&](int first, bool saves) {
    optim::SGD optimizer({torch::ones({1})}, 1.0);
    Scheduler scheduler(optimizer, arguments...);
    const Objects objects{{"optimizer", &optimizer}, {"scheduler", &scheduler}};
    std::vector<double> seen;
    for (int step = first; step < 12; ++step) {
      if (saves) {
        save_checkpoint(folder / std::to_string(step), Group(), objects);
      } else if (step == first) {
        load_checkpoint(folder / std::to_string(step), Group(), objects);
      }
      if constexpr (requires { scheduler.step(); }) {
        scheduler.step();
      } else {
        scheduler.step(/*metric=*/step == 1 ? 0.5F : 1.0F);
      }
      seen.push_back(optimizer.param_groups()[0].options().get_lr());
    }
    return seen;
  };
  const std::vector<double> whole = rates(0, true);
  EXPECT_LT(whole.back(), whole[6]);
  for (int first = 1; first < 12; ++first) {
    EXPECT_EQ(rates(first, false), std::vector(whole.begin() + first, whole.end()))
        << typeid(Scheduler).name() << " from " << first;
  }
}

// Row: C++: a scheduler
TEST(Checkpoint, SchedulersGoOnWhereTheyWere) {
  using Plateau = ReduceLROnPlateauScheduler;
  check_rates<optim::StepLR>(5U, 0.5);
  check_rates<Plateau>(Plateau::min, 0.5F, /*patience=*/2, 1e-4, Plateau::rel, /*cooldown=*/2);
  check_rates<SavedHalvesLate>();
  EXPECT_TRUE(throws([] { check_rates<HalvesLate>(); }, {"HalvesLate", "Saveable"}));
}

// A release saved the counters of LibTorch's scheduler: at the start, on a plateau and in a
// cooldown.
TEST(Checkpoint, StoredCountersOfAPlateauGoOnAsLibTorchsSchedulerDoes) {
  for (const int saved : {0, 4, 6}) {
    using Stock = optim::ReduceLROnPlateauScheduler;
    optim::SGD stock_optimizer({torch::ones({1})}, 1.0);
    optim::SGD optimizer({torch::ones({1})}, 1.0);
    Stock stock(stock_optimizer, Stock::min, 0.5F, 2, 1e-4, Stock::rel, 2);
    ReduceLROnPlateauScheduler ours(optimizer, Stock::min, 0.5F, 2, 1e-4, Stock::rel, 2);
    // Another machine has saved it, which is worth a warning that does not matter here.
    const auto path = "tests/data/release-bc34601/plateau-" + std::to_string(saved) + ".samestep";
    Warnings ignored;
    load_checkpoint(path, Group(), {{"optimizer", &optimizer}, {"scheduler", &ours}});
    for (int step = 0; step < 16; ++step) {
      stock.step(step == 1 ? 0.5F : 1.0F);
      if (step >= saved) {
        ours.step(step == 1 ? 0.5F : 1.0F);
        EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(),
                  stock_optimizer.param_groups()[0].options().get_lr())
            << "step " << step << " after a save at " << saved;
      }
    }
  }
}

TEST(Checkpoint, ALoadConvertsToTheModelsDtypeAndTheMomentsFollow) {
  const Folder folder;
  torch::nn::Linear saved(3, 2);
  torch::nn::Linear wider(3, 2);
  wider->to(torch::kDouble);
  optim::Adam first(saved->parameters());
  optim::Adam second(wider->parameters());
  saved(torch::ones({1, 3})).sum().backward();
  first.step();
  save_checkpoint(folder / "file", Group(), {{"model", saved.get()}, {"optimizer", &first}});
  load_checkpoint(folder / "file", Group(), {{"model", wider.get()}, {"optimizer", &second}});
  const auto moment = [](optim::Adam& optimizer, const at::Tensor& weight) {
    auto& state = *optimizer.state().at(weight.unsafeGetTensorImpl());
    return static_cast<optim::AdamParamState&>(state).exp_avg();
  };
  EXPECT_EQ(digest(wider->weight), digest(saved->weight.to(torch::kDouble)));
  EXPECT_EQ(digest(moment(second, wider->weight)),
            digest(moment(first, saved->weight).to(torch::kDouble)));
}

TEST(Checkpoint, AResumeWithoutItsSchedulerIsRefused) {
  const Folder folder;
  auto model = make_model(0);
  optim::SGD optimizer(model->parameters(), 1.0);
  optim::StepLR decay(optimizer, 5);
  auto loader = prepare(torch::data::datasets::TensorDataset(torch::ones({4, 1})), Group(),
                        {.batch_size = 2});
  const Objects all{
      {"model", model.get()}, {"optimizer", &optimizer}, {"loader", &loader}, {"decay", &decay}};
  save_checkpoint(folder / "file", Group(), all);

  const Warnings warnings;
  load_checkpoint(folder / "file", Group(), all);
  load_checkpoint(folder / "file", Group(), {{"model", model.get()}, {"optimizer", &optimizer}});
  load_checkpoint(folder / "file", Group(), {{"model", model.get()}, {"loader", &loader}});
  load_checkpoint(folder / "file", *model, optimizer, loader, {.strict = false});
  EXPECT_EQ(warnings.text, "");
  EXPECT_TRUE(throws([&] { load_checkpoint(folder / "file", *model, optimizer, loader); },
                     {"leaves out", "decay", ".strict = false"}));
}

struct Average : Saveable {
  Average(double value, int64_t size)
      : sum(torch::full({size}, value)), note(std::to_string(value)) {}
  Values state_dict() const override { return {{"sum", sum}, {"note", note}}; }
  void load_state_dict(const Values& state) override {
    note = std::get<std::string>(state.at("note"));
    sum.copy_(std::get<at::Tensor>(state.at("sum")));
  }
  at::Tensor sum;
  std::string note;
};

TEST(Checkpoint, OwnObjectsLoadOnAllRanksOrOnNone) {
  on_ranks(2, [] {
    const Group group = cpu_group();
    Average a(1, 2);
    Average b(2, 3);
    auto model = make_model(0);
    const Objects objects{{"a", &a}, {"b", &b}, {"model", model.get()}};
    save_checkpoint(shared("file"), group, objects);
    const std::string saved = digest_of(*model);

    a = Average(5, 2);
    b = Average(6, group.rank() == 1 ? 4 : 3);
    model->parameters()[0].detach().zero_();
    const std::string before = digest_of(*model);
    EXPECT_TRUE(throws([&] { load_checkpoint(shared("file"), group, objects); },
                       {"the saved b does not fit"}));
    EXPECT_TRUE(a.sum.eq(5).all().item<bool>() && b.sum.eq(6).all().item<bool>());
    EXPECT_EQ(a.note + b.note + digest_of(*model), "5.0000006.000000" + before);
    EXPECT_TRUE(throws([&] { load_checkpoint(shared("file"), group, {{"model", &a}}); },
                       {"model is a Saveable here"}));

    b = Average(6, 3);
    load_checkpoint(shared("file"), group, objects);
    EXPECT_TRUE(a.sum.eq(1).all().item<bool>() && b.sum.eq(2).all().item<bool>());
    EXPECT_EQ(a.note + b.note + digest_of(*model), "1.0000002.000000" + saved);
  });
}

/// A model with dropout, a tied weight, and a buffer that its forward pass replaces.
torch::jit::Module make_scripted(uint64_t seed) {
  torch::manual_seed(seed);
  torch::jit::Module module("Net");
  const torch::Tensor weight = torch::randn({6, 3}).requires_grad_();
  module.register_parameter("weight", weight, /*is_buffer=*/false);
  module.register_parameter("tied", weight, /*is_buffer=*/false);
  module.register_buffer("mean", torch::zeros({6}));
  module.register_attribute("calls", c10::IntType::get(), 0);
  module.define(R"(
    def forward(self, x):
      self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
      return torch.dropout(x - self.mean, 0.5, True) @ (self.weight + self.tied)
    def count(self, x):
      self.calls = self.calls + 1
      return (x @ self.weight).sum()
  )");
  return module;
}

/// Trains for an epoch after loading one file, saves another, and returns the weights' digest.
std::string train_scripted(const Group& group, const std::string& from, const std::string& to) {
  torch::jit::Module module = make_scripted(group.rank());
  optim::Adam optimizer(parameters_of(module), 0.1);
  auto loader = prepare(Noise(59), group, {.batch_size = 4, .shuffle = true, .seed = 3});
  GradientReducer reducer({module}, group, {.combine = {{"mean", "mean"}}});
  const Objects objects{{"model", &module}, {"optimizer", &optimizer}, {"loader", &loader}};
  for (int epoch = 0; epoch < (from.empty() && to.empty() ? 2 : 1); ++epoch) {
    if (!from.empty()) {
      load_checkpoint(shared(from), group, objects);
    }
    for (auto& step : loader.steps(12)) {
      reducer.backward(step, [&](const Example& batch) {
        return torch::cross_entropy_loss(module.forward({batch.data}).toTensor(), batch.target % 3);
      });
      optimizer.step();
    }
  }
  if (!to.empty()) {
    save_checkpoint(shared(to), group, objects);
  }
  EXPECT_TRUE(module.attr("mean").toTensor().ne(0).all().item<bool>());
  return std::to_string(digest(module.attr("weight").toTensor())) +
         std::to_string(digest(module.attr("mean").toTensor()));
}

TEST(Scripted, TrainsAlikeOnAnyRanksAndAfterAResume) {
  on_ranks(2, [] { train_scripted(cpu_group(), "", "half"); });
  on_ranks(3, [] {
    EXPECT_EQ(train_scripted(cpu_group(), "half", ""), train_scripted(Group(), "", ""));
  });
}

// Row: C++: a TorchScript module that changes a plain attribute
TEST(Scripted, GivesAutogradsGradientAndSavesAChangedNumber) {
  torch::jit::Module module = make_scripted(0);
  EXPECT_EQ(parameters_of(module).size(), 1);
  GradientReducer reducer({module}, Group());
  const auto step = *prepare(Noise(4), Group(), {.batch_size = 2, .seed = 0}).steps(4).begin();
  reducer.backward(step, [&](const Example& batch) {
    return module.run_method("count", batch.data).toTensor();
  });
  const torch::Tensor expected =
      (step.batches[0].data + step.batches[1].data).mean(0).unsqueeze(1).expand({6, 3});
  EXPECT_TRUE(module.attr("weight").toTensor().grad().allclose(expected, 1e-5, 1e-6));
  const Folder folder;
  torch::jit::Module other = make_scripted(0);
  save_checkpoint(folder / "file", Group(), Objects{{"model", &module}});
  load_checkpoint(folder / "file", Group(), Objects{{"model", &other}});
  EXPECT_EQ(other.attr("calls").toInt(), 1);
}

}  // namespace
}  // namespace samestep
