// Orders as torch::data samplers.
#pragma once

#include <samestep/order/order.h>
#include <torch/data/samplers/base.h>

namespace samestep {

/// Walks an order. Copies share the seed, the epoch and the start position, so the caller's handle
/// steers the copy inside a loader; that is thread-safe. Each copy has its own read position.
class SAMESTEP_API OrderSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Without a seed it takes that of torch's CPU generator.
  explicit OrderSampler(std::shared_ptr<const Order> order,
                        std::optional<uint64_t> seed = std::nullopt);

  /// Returns to the start position; it never advances the epoch. The size cannot change.
  void reset(std::optional<size_t> new_size = std::nullopt) override;
  /// An order of batches gives its next batch, whatever `batch_size` is.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;
  /// Stores the seed, the epoch and the start position.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  /// Another epoch than the present one puts the start position back to 0.
  void set_epoch(int64_t epoch);
  /// Sets the start position, from 0 to size().
  void seek(int64_t position);

  uint64_t seed() const;
  int64_t epoch() const;
  /// The start position.
  int64_t position() const;
  /// Positions in an epoch.
  int64_t size() const { return order_->info().size; }
  const std::shared_ptr<const Order>& order() const { return order_; }

 private:
  friend class BatchSamplerShard;
  friend struct LoaderCore;

  /// What copies do not share.
  struct Reading {
    bool begun = false;
    int64_t position = 0;
  };

  Reading& reading();
  std::vector<size_t> indices(int64_t position, int64_t count);

  std::shared_ptr<const Order> order_;
  std::shared_ptr<struct Steering> steering_;
  Reading reading_;
  std::shared_ptr<class EpochReader> reader_;
};

/// A new shuffle in each epoch.
class SeedableRandomSampler : public OrderSampler {
 public:
  explicit SeedableRandomSampler(int64_t size, std::optional<uint64_t> seed = std::nullopt,
                                 const RandomOrderOptions& options = {})
      : OrderSampler(random_order(size, options), seed) {}
};

/// Draws in proportion to the weights, which are float32 or float64.
class SAMESTEP_API WeightedSampler : public OrderSampler {
 public:
  WeightedSampler(const at::Tensor& weights, int64_t num_samples, bool replacement = true,
                  std::optional<uint64_t> seed = std::nullopt);
  WeightedSampler(const std::vector<double>& weights, int64_t num_samples, bool replacement = true,
                  std::optional<uint64_t> seed = std::nullopt)
      : OrderSampler(weighted_order(weights, num_samples, replacement), seed) {}
};

/// Mixes sources in fixed proportions. Its indices run over the sources, one after another.
class MixtureSampler : public OrderSampler {
 public:
  MixtureSampler(const std::vector<int64_t>& sizes, const std::vector<double>& weights,
                 int64_t num_samples, std::optional<uint64_t> seed = std::nullopt)
      : OrderSampler(mixture_order(sizes, weights, num_samples), seed) {}
};

/// Batches of similar length within a budget. Its positions count batches.
class TokenBudgetBatchSampler : public OrderSampler {
 public:
  TokenBudgetBatchSampler(const std::vector<int64_t>& lengths, int64_t max_tokens,
                          std::optional<uint64_t> seed = std::nullopt)
      : OrderSampler(token_budget_order(lengths, max_tokens), seed) {}
};

}  // namespace samestep
