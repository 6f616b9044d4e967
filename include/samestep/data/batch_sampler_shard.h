// Gives one rank its batches of a sampler, for use with LibTorch's own data loader.
#pragma once

#include <samestep/data/samplers.h>

namespace samestep {

/// Says how a BatchSamplerShard divides an order among the ranks.
struct ShardOptions {
  /// The number of samples in each rank's batch, from 1 to 2^40. It is ignored for an order of
  /// batches, such as a TokenBudgetBatchSampler's.
  int64_t batch_size = 1;
  /// The number of ranks, from 1 to 2^20.
  int64_t num_processes = 1;
  /// This rank, from 0 to `num_processes - 1`.
  int64_t process_index = 0;
  /// Whether to drop a last step that the order does not fill.
  bool drop_last = false;
  /// Whether to fill such a step, unless it is dropped, with padding from the order's start.
  /// Without padding, a rank's last batch may be short or missing.
  bool even_batches = true;
  /// Whether `batch_size` counts the samples of all ranks together. `num_processes` must then
  /// divide it, and the order must not be an order of batches.
  bool split_batches = false;
};

/// A torch::data sampler that gives one rank its part of each step. With b samples for each rank,
/// rank r takes the positions [p + r * b, p + (r + 1) * b) of the step that starts at p. An order
/// of batches is dealt to the ranks in turn, in whole batches.
///
/// The shard is a copy of its sampler in the sense of OrderSampler: they share the seed, the epoch
/// and the start position, and the same rules for threads apply. No call is collective, so give the
/// sampler the same seed on every rank.
///
/// ```cpp
/// const samestep::OrderSampler sampler(samestep::sequential_order(8));
/// samestep::BatchSamplerShard shard(sampler,
///                                   {.batch_size = 2, .num_processes = 2, .process_index = 1});
/// assert(shard.next(2) == std::vector<size_t>({2, 3}));
/// assert(shard.next(2) == std::vector<size_t>({6, 7}));
/// ```
class SAMESTEP_API BatchSamplerShard : public torch::data::samplers::Sampler<> {
 public:
  /// Makes a shard that begins at the sampler's start position. Throws std::invalid_argument if the
  /// options are out of range or contradict each other.
  BatchSamplerShard(OrderSampler sampler, const ShardOptions& options);

  /// Returns to the start position, as OrderSampler::reset() does.
  void reset(std::optional<size_t> new_size = std::nullopt) override { sampler_.reset(new_size); }

  /// Returns the dataset indices of this rank's next batch, or nothing if it has no more in this
  /// epoch. Throws std::invalid_argument unless `batch_size` is that of the options or, with
  /// `split_batches`, one rank's share of it. An order of batches ignores `batch_size`.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;

  /// Saves the sampler, as OrderSampler::save() does. The options are not stored, so the archive
  /// can be loaded on another number of ranks.
  void save(torch::serialize::OutputArchive& archive) const override { sampler_.save(archive); }

  /// Restores the sampler, with the effects and errors of OrderSampler::load().
  void load(torch::serialize::InputArchive& archive) override { sampler_.load(archive); }

  /// Selects the epoch, with the effects and errors of OrderSampler::set_epoch().
  void set_epoch(int64_t epoch) { sampler_.set_epoch(epoch); }

  /// Sets the start position, with the effects and errors of OrderSampler::seek(). `position` is an
  /// index into the whole order, so it counts what all ranks together have consumed.
  void seek(int64_t position) { sampler_.seek(position); }

  /// Returns the sampler's epoch.
  int64_t epoch() const { return sampler_.epoch(); }

  /// Returns the sampler's start position, which next() does not move.
  int64_t position() const { return sampler_.position(); }

  /// Returns the number of batches that a whole epoch gives this rank.
  int64_t size() const;

 private:
  OrderSampler sampler_;
  ShardOptions options_;
};

}  // namespace samestep
