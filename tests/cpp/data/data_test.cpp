// Samplers in LibTorch's own loader, and prepared loaders on one rank.
#include "fixtures.h"

namespace samestep {
namespace {

Indices drain(torch::data::samplers::Sampler<>& sampler, size_t batch_size) {
  Indices all;
  sampler.reset(std::nullopt);
  while (const auto batch = sampler.next(batch_size)) {
    all.insert(all.end(), batch->begin(), batch->end());
  }
  return all;
}

Loader<Example> shuffled(const Noise& dataset, int64_t workers = 0,
                         std::optional<uint64_t> seed = 7) {
  return prepare(dataset, Group(),
                 {.batch_size = 4, .shuffle = true, .seed = seed, .workers = workers});
}

TEST(Sampler, EqualsRandpermUnderSeedPlusEpoch) {
  for (const int64_t size : {1, 2, 3, 63, 64, 65, 1000, 1'100'000}) {
    for (const uint64_t seed : {uint64_t{0}, uint64_t{42}, ~uint64_t{0}}) {
      SeedableRandomSampler sampler(size, seed);
      sampler.set_epoch(3);
      ASSERT_EQ(drain(sampler, 1000), randperm(size, seed + 3)) << size;
    }
  }
}

TEST(SamplerAtScale, EqualsRandpermOnBothSidesOfItsThreshold) {
  for (const int64_t size : {214'748'363, 214'748'364}) {
    const torch::Tensor expected =
        torch::randperm(size, at::detail::createCPUGenerator(5), torch::kInt);
    SeedableRandomSampler sampler(size, 5);
    for (const int64_t start : {int64_t{0}, size / 2, size - 1000}) {
      sampler.seek(start);
      const auto batch = sampler.next(1000).value_or(std::vector<size_t>());
      EXPECT_EQ(Indices(batch.begin(), batch.end()),
                indices_of(expected.narrow(0, start, 1000).to(torch::kLong)));
    }
  }
}

TEST(Sampler, DrawsAsRandintDoes) {
  for (const int64_t size :
       {int64_t{7}, (int64_t{1} << 28) - 1, int64_t{1} << 28, int64_t{1} << 40}) {
    SeedableRandomSampler sampler(size, 9, {.replacement = true, .num_samples = 70});
    EXPECT_EQ(
        drain(sampler, 16),
        indices_of(torch::randint(size, {70}, at::detail::createCPUGenerator(9), torch::kLong)));
  }
}

TEST(Sampler, TheCallersHandleSteersTheStockLoader) {
  for (const size_t workers : {0, 2}) {
    const SeedableRandomSampler sampler(8, 42);
    BatchSamplerShard shard(sampler, {.batch_size = 2, .num_processes = 2, .process_index = 1});
    const auto stock =
        torch::data::make_data_loader(Noise(8).map(torch::data::transforms::Stack<>()), shard,
                                      torch::data::DataLoaderOptions(2).workers(workers));
    for (int64_t epoch = 0; epoch < 3; ++epoch) {
      shard.set_epoch(epoch);
      const Indices order = randperm(8, 42 + epoch);
      EXPECT_EQ(take(*stock), (Indices{order[2], order[3], order[6], order[7]}));
      shard.seek(4);
      EXPECT_EQ(take(*stock), part(order, 6, 8));
      EXPECT_EQ(sampler.epoch(), epoch);
    }
  }
}

TEST(Sampler, SavesSeedEpochAndStart) {
  SeedableRandomSampler sampler(20, 1);
  sampler.set_epoch(2);
  sampler.seek(6);
  sampler.set_epoch(2);
  std::stringstream file;
  torch::save(BatchSamplerShard(sampler, {}), file);
  SeedableRandomSampler loaded(20, 99);
  torch::load(loaded, file);
  EXPECT_EQ(drain(loaded, 3), part(randperm(20, 3), 6, 20));
  SeedableRandomSampler other(21, 1);
  EXPECT_TRUE(throws([&] { torch::load(other, file.seekg(0)); }, {"size", "20", "21"}));
  EXPECT_EQ(other.epoch(), 0);
}

TEST(Sampler, ShardsOfFewerSamplesThanRanksStayInRange) {
  for (int64_t rank = 0; rank < 8; ++rank) {
    BatchSamplerShard shard(SeedableRandomSampler(3, 0),
                            {.batch_size = 2, .num_processes = 8, .process_index = rank});
    EXPECT_EQ(shard.size(), 1);
    EXPECT_EQ(drain(shard, 2),
              (Indices{randperm(3, 0)[2 * rank % 3], randperm(3, 0)[((2 * rank) + 1) % 3]}));
  }
}

TEST(Sampler, RefusesBadArguments) {
  SeedableRandomSampler sampler(10, 0);
  BatchSamplerShard shard(sampler, {.batch_size = 4});
  EXPECT_TRUE(throws([&] { shard.next(5); }, {"5 and 4"}));
  EXPECT_TRUE(throws([&] { sampler.seek(11); }, {"seek", "got 11"}));
  EXPECT_TRUE(throws([&] { sampler.set_epoch(-1); }, {"set_epoch", "got -1"}));
  EXPECT_TRUE(throws([&] { sampler.reset(11); }, {"11", "10"}));
  EXPECT_TRUE(throws([&] { BatchSamplerShard(sampler, {.process_index = 1}); }, {"process_index"}));
  EXPECT_TRUE(throws([] { WeightedSampler(torch::ones({2, 2}), 1); }, {"float32[2,2]"}));
  EXPECT_TRUE(throws([] { prepare(Noise(0), Group()); }, {"size 0"}));
  EXPECT_TRUE(throws([] { prepare(Noise(4), Group(), {.workers = -1}); }, {"workers", "-1"}));
  EXPECT_TRUE(throws([&] { prepare(Noise(4), Group(), {.sampler = sampler}); }, {"10", "4"}));
  EXPECT_TRUE(throws([&] { prepare(Noise(10), Group(), {.shuffle = true, .sampler = sampler}); },
                     {"both"}));
  EXPECT_TRUE(throws<std::out_of_range>([] { shuffled(Noise(4)).batch_at(0, 4); }, {"got 4"}));
  EXPECT_TRUE(throws<std::logic_error>([] { sample_seed(); }, {"prepare"}));
}

TEST(Loader, ResumesAfterEveryBatchWithEqualBits) {
  auto whole = shuffled(Noise(22));
  std::vector<torch::Tensor> expected;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (auto& batch : whole) {
      expected.push_back(batch.data);
    }
  }
  EXPECT_FALSE(expected[0][0].equal(expected[0][1]) || expected[0][0].equal(expected[6][0]));
  for (const int64_t workers : {0, 1, 4}) {
    std::string state = shuffled(Noise(22)).state_dict().to_json();
    for (const torch::Tensor& data : expected) {
      auto loader = shuffled(Noise(22), workers, std::nullopt);
      loader.load_state_dict(State::from_json(state));
      EXPECT_TRUE(whole.batch_at(loader.epoch(), loader.position()).data.equal(data));
      EXPECT_TRUE(loader.begin()->data.equal(data));
      state = loader.state_dict().to_json();
    }
    EXPECT_EQ(State::from_json(state).position, 22);
  }
}

TEST(Loader, ReadsNoSkippedSample) {
  const Noise dataset(500'000);
  auto loader =
      prepare(dataset, Group(), {.batch_size = 4, .shuffle = true, .seed = 7, .check = false});
  State state = loader.state_dict();
  state.position = 122'500 * 4;
  loader.load_state_dict(state);
  EXPECT_EQ(take(loader, 1), part(randperm(500'000, 7), 490'000, 490'004));
  EXPECT_EQ(*dataset.reads, 4);
}

TEST(Loader, TakingAFewAtATimeLosesNothing) {
  auto loader = shuffled(Noise(50), 2);
  Indices seen;
  while (loader.epoch() == 0) {
    auto batch = loader.begin();
    for (int i = 0; i < 5 && batch != loader.end(); ++i, ++batch) {
      append(seen, indices_of(batch->target));
    }
  }
  EXPECT_EQ(seen, randperm(50, 7));
  static_assert(std::ranges::input_range<Loader<Example>> &&
                !std::ranges::sized_range<Loader<Example>>);
}

TEST(Loader, EvaluationStartsAgainButStepsGoOn) {
  auto loader = prepare(Noise(10), Group(), {.batch_size = 4});
  EXPECT_EQ(take(loader, 1), range(4));
  EXPECT_EQ(loader.steps(4).begin()->position, 4);
  EXPECT_EQ(take(loader), range(10));
}

TEST(Loader, FollowsItsSampler) {
  WeightedSampler sampler(std::vector<double>{1, 2, 3}, 12, true, 5);
  auto loader = prepare(Noise(3), Group(), {.batch_size = 4, .sampler = sampler});
  sampler.set_epoch(4);
  EXPECT_EQ(take(loader), drain(sampler, 5));
  EXPECT_EQ(loader.epoch(), 5);
}

TEST(Loader, APassFollowsACursorThatMovedUnderIt) {
  auto loader = shuffled(Noise(24), 2);
  Indices seen;
  for (auto& batch : loader) {
    append(seen, indices_of(batch.target));
    append(seen, take(loader, 1));
  }
  EXPECT_EQ(seen, randperm(24, 7));
}

TEST(Loader, RefusesAnotherOrdersStateAndChangesNothing) {
  auto loader = shuffled(Noise(24));
  take(loader, 2);
  const State before = loader.state_dict();
  EXPECT_TRUE(throws([&] { loader.load_state_dict(shuffled(Noise(25)).state_dict()); },
                     {"size", "25", "24"}));
  EXPECT_TRUE(throws([&] { loader.load_state_dict(shuffled(Noise(24), 0, 8).state_dict()); },
                     {"seed", "8", "7"}));
  EXPECT_TRUE(throws([&] { loader.load_state_dict(prepare(Noise(24), Group()).state_dict()); },
                     {"sequential", "torch"}));
  EXPECT_EQ(loader.state_dict(), before);
}

TEST(Loader, ADatasetsExceptionArrivesInOrderWithItsPosition) {
  for (const int64_t workers : {0, 3}) {
    auto loader = shuffled(Noise(24, randperm(24, 7)[9]), workers);
    for (int attempt = 0; attempt < 2; ++attempt) {
      try {
        take(loader);
        ADD_FAILURE();
      } catch (const DatasetError& error) {
        EXPECT_EQ(error.position, 9);
        EXPECT_TRUE(throws<DatasetError>([] { throw; }, {"epoch 0, position 9", "unreadable"}));
        EXPECT_THROW(std::rethrow_if_nested(error), std::domain_error);
      }
      EXPECT_EQ(loader.position(), 8);
    }
  }
}

TEST(Loader, KeysTransformsAndFetchesOnOneThread) {
  namespace transforms = torch::data::transforms;
  const auto dataset = Noise(6)
                           .map(transforms::TensorLambda<>([](const torch::Tensor& data) {
                             const torch::Tensor big = torch::randn({64, 4000}, sample_generator());
                             EXPECT_EQ(at::get_num_threads(), 1);
                             return data + big.mm(big.t()).sum();
                           }))
                           .map(transforms::Stack<>());
  const int threads = at::get_num_threads();
  const torch::Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  const torch::Tensor whole = prepare(dataset, Group(), {.batch_size = 6, .seed = 1}).begin()->data;
  for (auto& batch : prepare(dataset, Group(), {.batch_size = 2, .seed = 1, .workers = 2})) {
    EXPECT_TRUE(batch.data.equal(whole.index({batch.target})));
  }
  EXPECT_EQ(at::get_num_threads(), threads);
  EXPECT_TRUE(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

TEST(Loader, TakesTensorDatasetsSharedOnesAndMovesToTheDevice) {
  const torch::data::datasets::TensorDataset tensors(torch::arange(10));
  const PrepareOptions options{.batch_size = 10, .shuffle = true, .seed = 1, .workers = 1};
  EXPECT_EQ(indices_of(prepare(tensors, Group(), options).begin()->data), randperm(10, 1));
  auto shared = prepare(torch::data::datasets::make_shared_dataset<Noise>(10), Group(), options);
  EXPECT_EQ(take(shared), randperm(10, 1));
  const Example moved = *prepare(Noise(10), Group(torch::kMeta), options).begin();
  EXPECT_TRUE(moved.data.is_meta() && moved.target.is_meta());
}

TEST(Loader, GathersTheRowsOfAnyTensorDataset) {
  const torch::Tensor wide = torch::randn({9, 3, 100}, torch::kComplexFloat);
  for (const torch::Tensor& table : {wide, wide.conj(), wide.transpose(1, 2), wide.slice(0, 2),
                                     wide.slice(1, 0, 0), torch::arange(9).gt(3)}) {
    auto loader = prepare(torch::data::datasets::TensorDataset(table), Group(),
                          {.batch_size = 9, .shuffle = true, .seed = 1});
    const torch::Tensor rows = torch::tensor(randperm(table.size(0), 1));
    EXPECT_TRUE(loader.begin()->data.equal(table.index_select(0, rows))) << table.sizes();
  }
}

TEST(Loader, StartsAtOnceOnAHugeStatelessOrder) {
  auto loader = prepare(Noise(int64_t{1} << 40), Group(),
                        {.batch_size = 4, .shuffle = true, .seed = 1, .order = "stateless"});
  EXPECT_EQ(loader.size(), int64_t{1} << 38);
  EXPECT_EQ(take(loader, 2), loader.indices_at(0, 0, 8));
}

TEST(Loader, StepsOverWholeBatches) {
  const TokenBudgetBatchSampler sampler(range(30), 60, 1);
  auto loader = prepare(Noise(30), Group(), {.sampler = sampler});
  EXPECT_TRUE(throws([&] { loader.steps(8); }, {"micro_batches"}));
  Indices seen;
  for (auto& step : loader.steps({.micro_batches = 3})) {
    for (size_t i = 0; i < step.batches.size(); ++i) {
      EXPECT_TRUE(
          loader.batch_at(0, step.micro_batches[i].position).data.equal(step.batches[i].data));
      append(seen, indices_of(step.batches[i].target));
    }
  }
  EXPECT_EQ(sorted(seen), range(30));
}

TEST(Loader, PacksDocuments) {
  const Indices lengths{3, 0, 2, 1};
  const Packed packed(
      lengths, [&](int64_t i) { return torch::arange(lengths[i], torch::kInt) + (10 * i) + 1; }, 4);
  const PackedRows rows = *prepare(packed, Group(), {.batch_size = 2}).begin();
  EXPECT_EQ(indices_of(rows.input_ids), (Indices{1, 2, 3, 31, 21, 22, 0, 0}));
  EXPECT_EQ(indices_of(rows.labels), (Indices{-100, 2, 3, -100, -100, 22, -100, -100}));
  EXPECT_EQ(indices_of(rows.position_ids), (Indices{0, 1, 2, 0, 0, 1, 0, 1}));
  EXPECT_EQ(indices_of(rows.segment_ids), (Indices{1, 1, 1, 2, 1, 1, 0, 0}));
}

// tests/python/order/test_cursor.py checks these histories against a plain model, and Python's
// loader too.
TEST(Loader, FollowsTheRecordedHistories) {
  for (const KnownAnswer& known : known_answers("history")) {
    const auto make = [&](int64_t batch_size) {
      return prepare(Noise(known.integer(0)), Group(),
                     {.batch_size = batch_size,
                      .shuffle = known.integer(1) != 0,
                      .seed = 7,
                      .workers = batch_size % 3,
                      .drop_last = known.integer(2) != 0,
                      .check = false});
    };
    auto loader = make(2);
    State saved = loader.state_dict();
    Indices found;
    for (const std::string& word : std::span(known.words).subspan(3)) {
      const int64_t number = std::stoll(word.substr(1));
      if (word[0] == 't') {
        append(found, take(loader, number));
      } else if (word[0] == 's') {
        saved = loader.state_dict();
      } else if (word[0] == 'l') {
        loader = make(number);
        loader.load_state_dict(saved);
      } else if (!throws([&] { loader.set_epoch(number); }, {"before"})) {
        found.push_back(number);
      }
      append(found, {loader.epoch(), loader.position()});
    }
    EXPECT_EQ(found, Indices(known.expected.begin(), known.expected.end())) << known.line;
  }
}

}  // namespace
}  // namespace samestep
