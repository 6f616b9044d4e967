// A run that is stopped anywhere, and resumed, ends as the unbroken one does, and checks that.
#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

struct Stopped : std::runtime_error {
  Stopped() : std::runtime_error("stopped") {}
};

/// Two epochs with dropout, draws between steps, and a scheduler that steps after the inner loop.
/// It resumes from `path` if it can, and saves there when it passes the point with the number `at`.
class WholeProgram {
 public:
  WholeProgram(const Group& group, std::filesystem::path path, int at = -1)
      : trainer_(group, /*workers=*/0, /*size=*/24), path_(std::move(path)), at_(at) {}

  std::string run(bool stops = false) try {
    stops_ = stops;
    torch::manual_seed(5);
    if (std::filesystem::exists(path_)) {
      load_checkpoint(path_, trainer_.loader.group(), objects());
    }
    while (trainer_.loader.epoch() < 2) {
      for (auto& step : trainer_.loader.steps(8)) {
        train(step);
      }
      decay_.step();
      point(points++);
    }
    return digest_of(*trainer_.model);
  } catch (const Stopped&) {
    return "";
  }

  int points = 0;

 private:
  Objects objects() {
    return {{"model", trainer_.model.get()},
            {"optimizer", &trainer_.optimizer},
            {"loader", &trainer_.loader},
            {"decay", &decay_}};
  }

  void point(int number) {
    if (number == at_) {
      save_checkpoint(path_, trainer_.loader.group(), objects());
      if (stops_) {
        throw Stopped();
      }
    }
  }

  void train(const Step<Example>& step) {
    trainer_.reducer.backward(step, [&](const Example& batch) {
      const torch::Tensor loss = loss_of(trainer_.model, batch);
      point(points);
      return loss;
    });
    ++points;
    trainer_.optimizer.step();
    trainer_.model->parameters()[1].data() += torch::randn({});
    point(points++);
  }

  Trainer trainer_;
  torch::optim::StepLR decay_{trainer_.optimizer, 1, 0.5};
  std::filesystem::path path_;
  int at_;
  bool stops_ = false;
};

/// Collects what is written to std::clog.
class Log {
 public:
  Log() = default;
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log() { std::clog.rdbuf(before_); }
  std::string text() const { return lines_.str(); }

 private:
  std::ostringstream lines_;
  std::streambuf* before_ = std::clog.rdbuf(lines_.rdbuf());
};

void sweep_points(const Group& group, const std::filesystem::path& prefix, bool stops) {
  const Log log;
  const Warnings warnings;
  WholeProgram whole(group, prefix);
  const std::string want = whole.run();
  ASSERT_EQ(whole.points, 14);
  for (int at = 0; at < whole.points; ++at) {
    const std::filesystem::path path = prefix.string() + std::to_string(at);
    WholeProgram(group, path, at).run(stops);
    ASSERT_TRUE(std::filesystem::exists(path));
    EXPECT_EQ(WholeProgram(group, path, at % 3).run(), want) << "from point " << at;
    EXPECT_EQ(WholeProgram(group, path).run(), want) << "again, from point " << at;
  }
  EXPECT_EQ(warnings.text, "");
}

TEST(Resume, IsExactFromEveryPoint) {
  const Folder folder;
  sweep_points(Group(), folder / "goes on", /*stops=*/false);
  sweep_points(Group(), folder / "stops", /*stops=*/true);
}

TEST(Resume, IsExactFromEveryPointOnTwoRanks) {
  on_ranks(2, [] { sweep_points(cpu_group(), shared("run"), /*stops=*/false); });
}

TEST(Resume, AStateRemembersAnOpenPass) {
  const auto make = [] {
    return prepare(Noise(8), Group(), {.batch_size = 4, .shuffle = true, .seed = 1});
  };
  auto old = make();
  State inside;
  for ([[maybe_unused]] auto& batch : old) {
    inside = old.state_dict();
  }
  EXPECT_TRUE(inside.open && !old.state_dict().open);
  const Indices following = take(old);

  auto loader = make();
  loader.load_state_dict(State::from_json(inside.to_json()));
  EXPECT_EQ(std::pair(loader.epoch(), loader.position()), std::pair(int64_t{0}, int64_t{8}));
  EXPECT_EQ(take(loader), Indices());
  EXPECT_EQ(take(loader), following);
  loader.load_state_dict(inside);
  loader.set_epoch(1);
  EXPECT_EQ(take(loader), following);
}

TEST(Resume, EachRankGetsItsOwnGeneratorAndOtherRanksKeyedOnes) {
  const auto draw_after_load = [](const Group& group, uint64_t seed) {
    auto loader = prepare(Noise(8), group, {.batch_size = 2, .seed = 0});
    torch::manual_seed(seed);
    load_checkpoint(shared("run"), group, {{"loader", &loader}});
    return torch::rand({}).item<float>();
  };
  on_ranks(2, [&] {
    const Group group = cpu_group();
    auto loader = prepare(Noise(8), group, {.batch_size = 2, .seed = 0});
    torch::manual_seed(group.rank());
    save_checkpoint(shared("run"), group, {{"loader", &loader}});
    const auto next = torch::rand({}).item<float>();
    EXPECT_EQ(draw_after_load(group, 9), next);
  });
  EXPECT_EQ(draw_after_load(Group(), 1), draw_after_load(Group(), 2));
}

struct Shifted : torch::data::Dataset<Shifted> {
  explicit Shifted(int64_t by) : shift(by) {}
  Example get(size_t index) override {
    return {torch::tensor(static_cast<int64_t>(index) + shift), torch::zeros({})};
  }
  std::optional<size_t> size() const override { return 8; }
  int64_t shift;
};

TEST(Resume, AStateRefusesOtherDataOfTheSameSize) {
  const State state = prepare(Shifted(0), Group(), {.seed = 0}).state_dict();
  prepare(Shifted(0), Group(), {.seed = 0, .workers = 2}).load_state_dict(state);
  prepare(Shifted(1), Group(), {.seed = 0, .check = false}).load_state_dict(state);
  EXPECT_TRUE(throws([&] { prepare(Shifted(1), Group(), {.seed = 0}).load_state_dict(state); },
                     {"other data", "4 of 4", ".check = false"}));
}

TEST(Resume, TheJournalVerifiesARunFromOtherRanksAndFindsADeparture) {
  on_ranks(2, [] {
    Trainer trainer(cpu_group());
    trainer.train(1);
    save_checkpoint(shared("run"), *trainer.model, trainer.optimizer, trainer.loader);
    trainer.train(4);
  });
  for (const bool departs : {false, true}) {
    const Log log;
    const Warnings warnings;
    Trainer trainer{Group()};
    load_checkpoint(shared("run"), *trainer.model, trainer.optimizer, trainer.loader);
    trainer.train(1);
    trainer.model->parameters()[0].data() *= departs ? 1.001 : 1;
    trainer.train(5);
    EXPECT_EQ(log.text().find("bit for bit, the 4 steps") == std::string::npos, departs);
    EXPECT_EQ(warnings.text.find("step 2 after the checkpoint") != std::string::npos, departs);
  }
}

}  // namespace
}  // namespace samestep
