// A dataset that is read in chunks, in a sequence that does not depend on timing.
#pragma once

#include <samestep/data/loader/loader_base.h>
#include <samestep/data/loader/sample_generator.h>
#include <torch/data/samplers/random.h>
#include <torch/data/worker_exception.h>
// This one uses the header above, and does not include it.
#include <torch/data/datasets/chunk.h>

#include <deque>
#include <future>

namespace samestep {

/// Stands in for LibTorch's dataset of this name, and takes the same arguments. That one hands out
/// chunks as its threads happen to finish, and shuffles them with torch's default generator while
/// the model draws from it too. This one gives what a single such thread would, though
/// `preloader_count` threads read for it. It works only in a loader from prepare().
///
/// ```cpp
/// struct Reader : torch::data::datasets::ChunkDataReader<torch::Tensor> {
///   using BatchType = std::vector<torch::Tensor>;
///   BatchType read_chunk(size_t chunk) override { return {5, torch::tensor(int64_t(chunk))}; }
///   size_t chunk_count() override { return 4; }
///   void reset() override {}
/// };
/// using Shuffle = torch::data::samplers::RandomSampler;
/// const samestep::ChunkDataset<Reader> chunks(Reader(), Shuffle(0), Shuffle(0), {2, 10});
/// for (auto& batch : samestep::prepare(chunks, samestep::Group(), {.batch_size = 10})) {
///   assert(batch.size(0) == 10);
/// }
/// ```
template <typename Reader, typename ChunkSampler = torch::data::samplers::RandomSampler,
          typename ExampleSampler = torch::data::samplers::RandomSampler>
class ChunkDataset final
    : public torch::data::datasets::StatefulDataset<
          ChunkDataset<Reader, ChunkSampler, ExampleSampler>, typename Reader::BatchType> {
 public:
  using Chunk = Reader::BatchType;

  /// The options' `batch_size` and `cache_size` are not used, since the loader makes the batches.
  /// `preprocess` is called on the chunks that are shuffled together, before they are.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a user's sampler may be move-only.
  ChunkDataset(Reader reader, ChunkSampler chunk_sampler, ExampleSampler example_sampler,
               torch::data::datasets::ChunkDatasetOptions options,
               std::function<void(Chunk&)> preprocess = nullptr)
      : reader_(std::move(reader)),
        chunk_sampler_(std::move(chunk_sampler)),
        example_sampler_(std::move(example_sampler)),
        options_(options),
        preprocess_(std::move(preprocess)) {}

  /// Passes the epoch on to the reader and the samplers, where they have set_epoch().
  void set_epoch(int64_t epoch) {
    // This waits for the chunks that are being read.
    ahead_.clear();
    const auto tell = [&](auto& part) {
      if constexpr (requires { part.set_epoch(epoch); }) {
        part.set_epoch(epoch);
      }
    };
    tell(reader_);
    tell(chunk_sampler_);
    tell(example_sampler_);
  }

  /// Begins an epoch. Throws std::logic_error unless a prepared loader is the caller.
  void reset() override {
    key_ = sample_seed();
    ahead_.clear();
    waiting_.clear();
    shuffled_.clear();
    reader_.reset();
    // The whole sequence is drawn now, so that it does not depend on how far ahead chunks are read.
    chunk_sampler_.reset(reader_.chunk_count());
    while (auto chunks = chunk_sampler_.next(options_.cross_chunk_shuffle_count())) {
      waiting_.push_back(std::move(*chunks));
    }
  }

  /// Returns the next example, or nothing at the epoch's end. A loader asks for one at a time.
  std::optional<Chunk> get_batch(size_t /*count*/) override {
    while (shuffled_.empty() && !(ahead_.empty() && waiting_.empty())) {
      shuffle_next();
    }
    if (shuffled_.empty()) {
      return std::nullopt;
    }
    Chunk one{std::move(shuffled_.front())};
    shuffled_.pop_front();
    return one;
  }

  std::optional<size_t> size() const override { return std::nullopt; }
  /// These two do nothing, since the loader's state says where the dataset stands.
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

 private:
  void shuffle_next() {
    read_ahead();
    Chunk data = ahead_.front().get();
    ahead_.pop_front();
    read_ahead();
    if (preprocess_) {
      preprocess_(data);
    }
    if (!data.empty()) {
      example_sampler_.reset(data.size());
      while (const auto indices = example_sampler_.next(data.size())) {
        for (const size_t index : *indices) {
          shuffled_.push_back(data.at(index));
        }
      }
    }
  }

  void read_ahead() {
    const bool portable = detail::fetches_portably();
    for (; !waiting_.empty() && ahead_.size() < options_.preloader_count(); waiting_.pop_front()) {
      ahead_.push_back(std::async(std::launch::async, [this, portable, chunks = waiting_.front()] {
        Chunk data;
        for (const size_t chunk : chunks) {
          detail::under_chunk_key(key_, static_cast<int64_t>(chunk), portable, [&] {
            std::ranges::move(reader_.read_chunk(chunk), std::back_inserter(data));
          });
        }
        return data;
      }));
    }
  }

  Reader reader_;
  ChunkSampler chunk_sampler_;
  ExampleSampler example_sampler_;
  torch::data::datasets::ChunkDatasetOptions options_;
  std::function<void(Chunk&)> preprocess_;
  /// The key under which the epoch was opened.
  uint64_t key_ = 0;
  /// The examples that come next.
  std::deque<typename Chunk::value_type> shuffled_;
  /// The groups of chunks that are shuffled together: those still to be read, and those being read.
  std::deque<std::vector<size_t>> waiting_;
  std::deque<std::shared_future<Chunk>> ahead_;
};

}  // namespace samestep
