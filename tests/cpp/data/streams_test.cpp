// Prepared loaders over a StatefulDataset, a StreamDataset and a ChunkDataset.
#include <thread>

#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

namespace datasets = torch::data::datasets;
namespace samplers = torch::data::samplers;
using Rows = std::vector<Example>;

/// A row's data is noise from torch's default generator or its own, and its target its number.
Example noisy_row(int64_t number, std::optional<at::Generator> generator = {}) {
  return {torch::randn({6}, std::move(generator)), torch::tensor(number)};
}

/// Gives `count` rows, numbered from `first`, which grows by `drift` at each reset.
struct Counting : datasets::StatefulDataset<Counting, Rows, size_t> {
  explicit Counting(int64_t rows, int64_t start = 0, int64_t step = 0)
      : count(rows), first(start), drift(step) {}
  std::optional<Rows> get_batch(size_t wanted) override {
    Rows rows;
    for (; rows.size() < wanted && next < count; ++next) {
      if (next == bad) {
        throw std::domain_error("unreadable");
      }
      rows.push_back(noisy_row(first + next));
    }
    return rows.empty() ? std::nullopt : std::optional(rows);
  }
  void reset() override { next = 0, first += drift; }
  std::optional<size_t> size() const override { return std::nullopt; }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

  int64_t count, first, drift, next = 0, bad = -1;
};

/// Has no end, and no reset().
struct Endless : datasets::StreamDataset<Endless, Rows> {
  Rows get_batch(size_t wanted) override {
    Rows rows;
    while (rows.size() < wanted) {
      rows.push_back(noisy_row(next++));
    }
    return rows;
  }
  std::optional<size_t> size() const override { return 10; }
  int64_t next = 0;
};

/// Seven chunks of 0 to 18 rows. Early ones take longest, so threads finish out of turn.
struct SlowChunks : datasets::ChunkDataReader<Example> {
  using BatchType = Rows;
  Rows read_chunk(size_t chunk) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(7 - chunk));
    Rows rows;
    for (size_t i = 0; i < 3 * chunk; ++i) {
      rows.push_back(noisy_row(static_cast<int64_t>((100 * chunk) + i),
                               keyed ? std::optional(sample_generator()) : std::nullopt));
    }
    return rows;
  }
  size_t chunk_count() override { return 7; }
  void reset() override {}
  bool keyed = true;
};

template <typename Sampler = samplers::RandomSampler,
          template <typename...> typename Dataset = ChunkDataset>
auto chunk_dataset(size_t preloaders, bool keyed = true) {
  SlowChunks reader;
  reader.keyed = keyed;
  return datasets::make_shared_dataset<Dataset<SlowChunks, Sampler, Sampler>>(
      reader, Sampler(0), Sampler(0), datasets::ChunkDatasetOptions(preloaders, /*batch_size=*/4));
}

TEST(Streams, AStoredStateOfLibTorchsChunkDatasetGoesOnWithTheSameRows) {
  struct Reader : datasets::ChunkDataReader<at::Tensor> {
    using BatchType = std::vector<at::Tensor>;
    BatchType read_chunk(size_t chunk) override {
      const auto first = static_cast<int64_t>(10 * chunk);
      return torch::arange(first, first + 3 + static_cast<int64_t>(chunk)).unbind();
    }
    size_t chunk_count() override { return 4; }
    void reset() override {}
  };
  using Shuffle = samplers::RandomSampler;
  auto loader = prepare(ChunkDataset<Reader>(Reader(), Shuffle(0), Shuffle(0), {2, 3}), Group(),
                        {.batch_size = 1, .seed = 7});
  loader.load_state_dict(
      State::from_json(read_file("tests/data/release-bc34601/chunks-state.json")));
  std::string rest;
  for (const at::Tensor& row : loader) {
    rest += std::to_string(row.item<int64_t>()) + " ";
  }
  EXPECT_EQ(rest, read_file("tests/data/release-bc34601/chunks-rest.txt"));
}

/// The digests of the rows of one pass, or of its first batches.
std::vector<uint64_t> row_digests(Loader<Example>& loader, int64_t batches = -1) {
  std::vector<uint64_t> seen;
  for (auto& batch : loader) {
    for (const torch::Tensor& row : batch.data.unbind()) {
      seen.push_back(digest(row));
    }
    if (--batches == 0) {
      break;
    }
  }
  return seen;
}

/// `make` prepares a loader whose samples differ between the two kinds of kernels.
void check_kernels_of(const std::function<Loader<Example>()>& make) {
  const auto under = [&](bool portable) {
    const DeterministicGuard guard({.portable = portable});
    return make();
  };
  std::vector<std::vector<uint64_t>> passes;
  for (const bool portable : {false, true}) {
    auto plain = under(portable);
    const std::vector<uint64_t>& expected = passes.emplace_back(row_digests(plain));
    auto first = under(portable);
    auto second = under(!portable);
    const DeterministicGuard later({.portable = !portable});
    std::vector<uint64_t> seen = row_digests(first, 2);
    row_digests(second, 1);
    EXPECT_EQ(first.state_dict().portable, portable);
    second.load_state_dict(State::from_json(first.state_dict().to_json()));
    std::ranges::copy(row_digests(second), std::back_inserter(seen));
    EXPECT_EQ(seen, expected);
  }
  EXPECT_NE(passes[0], passes[1]);
}

TEST(Loader, KeepsItsKernelsUnlessAStateHasOthers) {
  check_kernels_of([] {
    return prepare(Noise(20), Group(), {.batch_size = 4, .shuffle = true, .seed = 1, .workers = 2});
  });
  check_kernels_of([] { return prepare(chunk_dataset(2), Group(), {.batch_size = 4, .seed = 1}); });
}

TEST(Streams, GiveTheRowsOfLibTorchsLoader) {
  const Warnings warnings;
  const auto stock = torch::data::make_data_loader(
      chunk_dataset<samplers::SequentialSampler, datasets::ChunkDataset>(1, /*keyed=*/false),
      /*options=*/4);
  Indices expected;
  for (const Rows& rows : *stock) {
    for (const Example& row : rows) {
      expected.push_back(row.target.item<int64_t>());
    }
  }
  auto chunks = prepare(chunk_dataset<samplers::SequentialSampler>(3), Group(), {.batch_size = 4});
  auto counting = prepare(Counting(11), Group(), {.batch_size = 4});
  auto endless = prepare(Endless(), Group(), {.batch_size = 4});
  for (const int64_t epoch : {0, 1}) {
    EXPECT_EQ(take(chunks), expected);
    EXPECT_EQ(take(counting), range(11));
    EXPECT_EQ(take(endless), part(range(20), 10 * epoch, 10 * (epoch + 1)));
  }
  EXPECT_EQ(endless.size(), 3);
  EXPECT_EQ(warnings.text, "");
}

/// Resumes after each batch of two epochs, with another batch size and number of threads.
void check_resumes(const auto& make) {
  const Warnings warnings;
  auto whole = prepare(make(1), Group(), {.batch_size = 5, .seed = 1});
  const std::array epochs{row_digests(whole), row_digests(whole)};
  EXPECT_NE(epochs[0], epochs[1]);
  EXPECT_EQ(digest(whole.batch_at(0, 5).data[1]), epochs[0][6]);
  for (const int64_t epoch : {0, 1}) {
    for (int64_t batches = 1; 5 * batches < std::ssize(epochs.at(epoch)); batches += 3) {
      auto old = prepare(make(2), Group(), {.batch_size = 5, .seed = 1});
      old.set_epoch(epoch);
      std::vector<uint64_t> seen = row_digests(old, batches);
      auto fresh = prepare(make(3), Group(), {.batch_size = 3, .workers = 2});
      fresh.load_state_dict(State::from_json(old.state_dict().to_json()));
      std::ranges::copy(row_digests(fresh), std::back_inserter(seen));
      EXPECT_EQ(seen, epochs.at(epoch)) << epoch << " " << batches;
    }
  }
  EXPECT_EQ(warnings.text, "");
}

// Row: C++: a stateful dataset, a stream or a `ChunkDataset`
TEST(Streams, ResumeAndReplayWhateverTheThreads) {
  const auto augment = torch::data::transforms::Lambda<Example>([](Example row) {
    row.data += torch::randn({6}, sample_generator());
    return row;
  });
  check_resumes([](size_t /*threads*/) { return Counting(23); });
  check_resumes([](size_t /*threads*/) { return Endless(); });
  check_resumes([&](size_t threads) { return chunk_dataset(threads).map(augment); });
}

std::string train_on_chunks(const Group& group, int64_t steps, bool resumes) {
  auto model = make_model();
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  auto loader = prepare(chunk_dataset(2).map(torch::data::transforms::Stack<>()), group,
                        {.batch_size = 4, .seed = 2, .workers = group.rank()});
  GradientReducer reducer(*model, group);
  if (resumes) {
    load_checkpoint(shared("chunks"), *model, optimizer, loader);
  }
  while (steps > 0) {
    for (auto& step : loader.steps(24)) {
      reducer.backward(step, [&](const Example& batch) { return loss_of(model, batch); });
      optimizer.step();
      if (--steps == 0) {
        break;
      }
    }
  }
  if (group.size() == 2) {
    save_checkpoint(shared("chunks"), *model, optimizer, loader);
  }
  return digest_of(*model);
}

TEST(Streams, TrainAlikeOnAnyRanks) {
  on_ranks(2, [] { train_on_chunks(cpu_group(), 4, /*resumes=*/false); });
  on_ranks(3, [] {
    const Warnings warnings;
    EXPECT_EQ(train_on_chunks(cpu_group(), 4, true), train_on_chunks(Group(), 8, false));
    // Plain iteration pads the last step from the start of the epoch.
    auto loader = prepare(Counting(7), cpu_group(), {.batch_size = 2});
    const int64_t first = 2 * loader.group().rank();
    EXPECT_EQ(take(loader), (Indices{first, first + 1, (first + 6) % 7, first}));
    EXPECT_EQ(warnings.text, "");
  });
}

TEST(Streams, AreRefusedWhenTheirRowsDiffer) {
  on_ranks(2, [] {
    const Group group = cpu_group();
    auto loader = prepare(Counting(16 + group.rank()), group, {.batch_size = 2, .seed = 0});
    const bool refused = throws([&] { take(loader); }, {"have read different rows"});
    EXPECT_TRUE(group.all_gather(torch::tensor({refused ? 1 : 0})).any().item<bool>());
  });
  if (!in_parent()) {
    return;
  }
  EXPECT_TRUE(throws([] { prepare(Counting(20, 0, /*step=*/1), Group()); }, {"keeps a counter"}));

  auto old = prepare(Counting(20), Group(), {.batch_size = 4, .seed = 0});
  take(old, 2);
  for (const auto& [changed, words] :
       {std::pair(Counting(20, /*start=*/1), "the first 8 of epoch 0"),
        std::pair(Counting(5), "the stream has only 5")}) {
    auto fresh = prepare(changed, Group(), {.batch_size = 4, .seed = 0});
    fresh.load_state_dict(old.state_dict());
    EXPECT_TRUE(throws([&] { take(fresh); }, {words}));
  }
}

TEST(Streams, NameWhatTheyCannotDo) {
  EXPECT_TRUE(throws([] { prepare(Counting(3), Group(), {.shuffle = true}); }, {".shuffle"}));
  auto loader = prepare(Counting(3), Group());
  EXPECT_TRUE(throws([&] { loader.size(); }, {"does not know its length"}));
  EXPECT_TRUE(throws([&] { loader.indices_at(0, 0); }, {"batch_at"}));
  EXPECT_TRUE(throws([&] { loader.steps(1, {.across_epochs = true}).begin(); }, {"endless"}));
  auto empty = prepare(Counting(0), Group(), {.check = false});
  EXPECT_TRUE(throws([&] { take(empty); }, {"no row in epoch 0"}));
  EXPECT_TRUE(throws<std::logic_error>([] { chunk_dataset(1)->reset(); }, {"samestep::prepare()"}));
  Counting damaged(30);
  damaged.bad = 17;
  auto failing = prepare(damaged, Group(), {.batch_size = 2});
  EXPECT_TRUE(throws<DatasetError>([&] { take(failing); }, {"row 17", "unreadable"}));
}

}  // namespace
}  // namespace samestep
