#include "order/progress.h"

#include "histories.h"
#include "order/plan.h"

namespace samestep {
namespace {

/// Drives Progress as its header tells a loader to. Like a loader that fetches ahead, it plans each
/// leg once, so it hands out stale batches if Progress fails to end a leg.
class Driven {
 public:
  explicit Driven(const HistoryRules& rules)
      : layout_(loader_layout({.batch_size = rules.batch_size, .drop_last = rules.drop_last})),
        identity_{.order = rules.shuffle ? "torch" : "sequential", .size = rules.size},
        progress_(identity_.order, 7, true) {}

  SavedSpot state() const {
    const State now = progress_.state(identity_);
    return {{now.epoch, now.position}, now.open};
  }
  Spot shown() const { return {progress_.shown().epoch, progress_.shown().position}; }
  void begin(size_t pass, bool steps) { passes_.at(pass) = {progress_.begin_pass(steps), 0}; }
  void set_epoch(int64_t epoch) { progress_.set_epoch(epoch); }
  void seek(int64_t position) { progress_.seek(position, identity_.size); }

  void load(const SavedSpot& saved) {
    State state = progress_.state(identity_);
    std::tie(state.epoch, state.position) = saved.first;
    state.open = saved.second;
    progress_.check(state, identity_);
    progress_.load(state, 0);
  }

  std::optional<Spot> take(size_t pass) {
    auto& [leg, step] = passes_.at(pass);
    while (leg) {
      const Plan plan(layout_, identity_.size, leg->start);
      const bool owned = progress_.owns(leg->id);
      progress_.advance(leg->id, plan.end(step), plan.end(step) == plan.size());
      if (owned && step < plan.steps()) {
        return Spot(leg->epoch, plan.position(step++));
      }
      const int64_t reached = step == 0 && !owned ? leg->start : plan.end(step - 1);
      leg = progress_.follow(
          *leg, {.epoch = leg->epoch, .position = reached, .ended = reached == plan.size()});
      step = 0;
    }
    return std::nullopt;
  }

 private:
  Layout layout_;
  Identity identity_;
  Progress progress_;
  std::array<std::pair<std::optional<Leg>, int64_t>, 2> passes_;
};

TEST(Progress, FollowsThePlainModelThroughRandomHistories) {
  for (uint32_t seed = 0; seed < 3000; ++seed) {
    ASSERT_EQ(play_history<Driven>(seed), play_history<PlainLoader>(seed)) << "seed " << seed;
  }
}

TEST(Progress, OnlyAnImplicitSeedGivesWayToAState) {
  const Identity identity{.order = "torch", .size = 8};
  const State state = Progress("torch", 5, false).state(identity);
  Progress implicit("torch", 6, false);
  implicit.check(state, identity);
  implicit.load(state, 0);
  EXPECT_EQ(implicit.begin_pass(false).value_or(Leg{}).seed, 5);
  EXPECT_TRUE(throws([&] { Progress("torch", 6, true).check(state, identity); }, {"seed is 5"}));
}

TEST(Progress, WarnsOnceOfAnotherGlobalBatchThanTheCheckpoints) {
  Progress progress("torch", 0, false);
  const State state = progress.state({.order = "torch", .size = 8});
  EXPECT_FALSE(progress.use_global_batch(2) || progress.use_global_batch(4));
  progress.load(state, 6);
  // A rollback to a plain state does not forget what the weights were trained with.
  progress.load(state, 0);
  EXPECT_EQ(progress.global_batch(), 6);
  EXPECT_NE(progress.use_global_batch(4).value_or("").find("is 6, and this run's is 4"),
            std::string::npos);
  EXPECT_FALSE(progress.use_global_batch(2));
}

}  // namespace
}  // namespace samestep
