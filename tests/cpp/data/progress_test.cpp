// How a prepared loader and its sampler move the cursor. tests/python/order/test_progress.py has
// the same.
#include "fixtures.h"
#include "histories.h"
#include "ranks.h"

namespace samestep {
namespace {

/// A real loader, steered through its sampler, behind the methods of PlainLoader.
class Steered {
 public:
  explicit Steered(const HistoryRules& rules)
      : rules_(rules),
        sampler_(rules.shuffle ? random_order(rules.size) : sequential_order(rules.size), 7),
        loader_(prepare(Noise(rules.size), Group(),
                        {.batch_size = rules.batch_size,
                         .sampler = sampler_,
                         .workers = rules.size % 2,
                         .drop_last = rules.drop_last,
                         .check = false})) {}

  SavedSpot state() const {
    const State now = loader_.state_dict();
    return {{now.epoch, now.position}, now.open};
  }
  Spot shown() const { return {loader_.epoch(), loader_.position()}; }
  void set_epoch(int64_t epoch) { sampler_.set_epoch(epoch); }
  void seek(int64_t position) { sampler_.seek(position); }

  void load(const SavedSpot& saved) {
    State state = loader_.state_dict();
    std::tie(state.epoch, state.position) = saved.first;
    state.open = saved.second;
    loader_.load_state_dict(state);
  }

  void begin(size_t pass, bool steps) {
    // A pass that is dropped after one batch counts as a peek, which the model does not know.
    dropped_.push_back(passes_.at(pass));
    const auto over = [](auto at, auto indices_in) {
      return [=]() mutable {
        Indices found;
        if (at != std::default_sentinel) {
          found = indices_in(*at);
          ++at;
        }
        return found;
      };
    };
    if (steps) {
      passes_.at(pass) = over(loader_.steps(rules_.batch_size).begin(),
                              [](auto& step) { return indices_of(step.batches.at(0).target); });
    } else {
      passes_.at(pass) =
          over(loader_.begin(), [](auto& batch) { return indices_of(batch.target); });
    }
  }

  std::optional<Spot> take(size_t pass) {
    const Indices found = passes_.at(pass)();
    if (found.empty()) {
      return std::nullopt;
    }
    const int64_t epoch = loader_.state_dict().epoch;
    const Indices order = rules_.shuffle ? randperm(rules_.size, 7 + epoch) : range(rules_.size);
    return Spot(epoch, std::ranges::search(order, found).begin() - order.begin());
  }

 private:
  HistoryRules rules_;
  OrderSampler sampler_;
  Loader<Example> loader_;
  std::array<std::function<Indices()>, 2> passes_;
  std::vector<std::function<Indices()>> dropped_;
};

TEST(Loader, FollowsThePlainModelThroughRandomHistories) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    ASSERT_EQ(play_history<Steered>(seed), play_history<PlainLoader>(seed)) << "seed " << seed;
  }
}

TEST(Loader, APassFollowsARollbackOnItsLastBatch) {
  auto loader = prepare(Noise(6), Group(), {.batch_size = 2, .shuffle = true, .seed = 7});
  Indices seen;
  State saved;
  for (auto& batch : loader) {
    append(seen, indices_of(batch.target));
    if (seen.size() == 2) {
      saved = loader.state_dict();
    } else if (seen.size() == 6) {
      loader.load_state_dict(saved);
    }
  }
  Indices expected = randperm(6, 7);
  append(expected, part(randperm(6, 7), 2, 6));
  EXPECT_EQ(seen, expected);
}

TEST(Loader, ASeekStaysInTheLoadersEpoch) {
  SeedableRandomSampler sampler(8, 7);
  auto loader = prepare(Noise(8), Group(), {.batch_size = 2, .sampler = sampler});
  take(loader);
  take(loader);
  sampler.seek(4);
  EXPECT_EQ(sampler.epoch(), 2);
  EXPECT_EQ(take(loader), part(randperm(8, 7 + 2), 4, 8));
}

TEST(Loader, TakesTheSeedThatIsLoadedIntoItsSampler) {
  SeedableRandomSampler saved(8, 1);
  saved.set_epoch(2);
  saved.seek(2);
  std::stringstream file;
  torch::save(saved, file);
  SeedableRandomSampler sampler(8, 99);
  auto loader = prepare(Noise(8), Group(), {.batch_size = 2, .sampler = sampler});
  auto with_own_seed = prepare(Noise(8), Group(), {.batch_size = 2, .sampler = sampler, .seed = 5});
  torch::load(sampler, file);
  EXPECT_EQ(take(loader), part(randperm(8, 1 + 2), 2, 8));
  EXPECT_EQ(take(with_own_seed), part(randperm(8, 5 + 2), 2, 8));
  auto later = prepare(Noise(8), Group(), {.batch_size = 2, .sampler = sampler});
  EXPECT_EQ(take(later), part(randperm(8, 1 + 2), 2, 8));
}

TEST(Ranks, KeepRank0sSeedWhenEachLoadsItsOwnSampler) {
  on_ranks(2, [] {
    const Group group = cpu_group();
    torch::manual_seed(100 + group.rank());
    SeedableRandomSampler sampler(8);
    auto loader = prepare(Noise(8), group, {.sampler = sampler});
    std::stringstream file;
    torch::save(sampler, file);
    torch::load(sampler, file);
    EXPECT_EQ(loader.state_dict().seed, 100);
  });
}

TEST(Loader, AnotherTryAtAFailedStepGetsThatStep) {
  auto loader = prepare(Noise(8, /*throws_at=*/1), Group(), {.batch_size = 1, .workers = 2});
  auto at = loader.begin();
  ++at;
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(throws<DatasetError>([&] { *at; }, {"position 1"}));
  }
}

TEST(Loader, KeysBatchesAndMicroBatchesByEpochAndPosition) {
  using Collate = torch::data::transforms::BatchLambda<std::vector<Example>, uint64_t>;
  auto loader =
      prepare(Noise(4).map(Collate([](const auto& /*samples*/) { return sample_seed(); })), Group(),
              {.batch_size = 2, .seed = 7});
  loader.set_epoch(2);
  const auto step = *loader.steps(4).begin();
  // These are reference.key(purpose, 7, 2, 2) of tests/python/reference.py, for purposes 2 and 3.
  EXPECT_EQ(step.batches.at(1), 15383167631297595203U);
  EXPECT_EQ(step.micro_batches.at(1).key, 1915675150403186235U);
}

TEST(Checkpoint, WarnsOfAnotherBatchSize) {
  const Folder folder;
  auto saved = prepare(Noise(8), Group(), {.batch_size = 2});
  auto other = prepare(Noise(8), Group(), {.batch_size = 4});
  save_checkpoint(folder / "file", Group(), {{"loader", &saved}});
  const Warnings warnings;
  load_checkpoint(folder / "file", Group(), {{"loader", &other}});
  EXPECT_NE(warnings.text.find("batch_size is 2, and this run's is 4"), std::string::npos);
}

}  // namespace
}  // namespace samestep
