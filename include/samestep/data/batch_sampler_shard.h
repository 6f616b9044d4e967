// One rank's batches of a sampler, for LibTorch's own loader.
#pragma once

#include <samestep/data/samplers.h>

namespace samestep {

struct ShardOptions {
  /// For each rank. An order of batches ignores it.
  int64_t batch_size = 1;
  int64_t num_processes = 1;
  int64_t process_index = 0;
  /// Drops a last step that the order does not fill.
  bool drop_last = false;
  /// Otherwise, fills that step from the order's start.
  bool even_batches = true;
  /// `batch_size` is for all ranks together.
  bool split_batches = false;
};

/// With b samples a rank, rank r takes positions [p + r b, p + (r + 1) b) of the step at p. It
/// shares the sampler's seed, epoch and start position, as its copies do.
class SAMESTEP_API BatchSamplerShard : public torch::data::samplers::Sampler<> {
 public:
  BatchSamplerShard(OrderSampler sampler, const ShardOptions& options);

  void reset(std::optional<size_t> new_size = std::nullopt) override { sampler_.reset(new_size); }
  /// Throws if `batch_size` is not the shard's own.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override { sampler_.save(archive); }
  void load(torch::serialize::InputArchive& archive) override { sampler_.load(archive); }

  void set_epoch(int64_t epoch) { sampler_.set_epoch(epoch); }
  /// `position` counts the samples of all ranks.
  void seek(int64_t position) { sampler_.seek(position); }
  int64_t epoch() const { return sampler_.epoch(); }
  int64_t position() const { return sampler_.position(); }

  /// The batches that a whole epoch gives this rank.
  int64_t size() const;

 private:
  OrderSampler sampler_;
  ShardOptions options_;
};

}  // namespace samestep
