// Wraps the orders of order/order.h as torch::data samplers, which work with prepare() and with
// LibTorch's own data loader.
#pragma once

#include <samestep/order/order.h>
#include <torch/data/samplers/base.h>

namespace samestep {

/// A sampler that gives the indices of an order, from its start position to the end of its epoch.
/// No call is collective.
///
/// Copies share the seed, the epoch and the start position. A loader keeps a copy of its sampler,
/// so this lets your handle steer the one inside the loader. Different threads may use different
/// copies at once, but each copy is for one thread at a time, because it tracks by itself how far
/// next() has come. After set_epoch(), seek() or load(), the copy that was called begins again at
/// the start position, and the other copies do so at their next reset().
///
/// ```cpp
/// samestep::OrderSampler sampler(samestep::sequential_order(5));
/// sampler.seek(2);
/// assert(sampler.next(2) == std::vector<size_t>({2, 3}));
/// assert(sampler.next(2) == std::vector<size_t>({4}));
/// assert(!sampler.next(2));
/// ```
class SAMESTEP_API OrderSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Makes a sampler at position 0 of epoch 0. Without a `seed`, it takes the seed that torch's CPU
  /// generator has at this moment. Throws std::invalid_argument if `order` is null, or if its size
  /// is not from 1 to kMaxSize.
  explicit OrderSampler(std::shared_ptr<const Order> order,
                        std::optional<uint64_t> seed = std::nullopt);

  /// Makes this copy begin again at the start position. It never advances the epoch: call
  /// set_epoch() for that. Throws std::invalid_argument if `new_size` is given and is not the size
  /// of the order's dataset.
  void reset(std::optional<size_t> new_size = std::nullopt) override;

  /// Returns the dataset indices of the next `batch_size` positions, fewer at the end of the epoch,
  /// and nothing after that. An order of batches gives its next batch, whatever size is asked for.
  /// Throws std::invalid_argument if `batch_size` is 0.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;

  /// Stores the seed, the epoch, the start position and what identifies the order. Neither next()
  /// nor a loader's pass moves the start position, so call seek() first to save in the middle of an
  /// epoch. For a prepared loader, save its state_dict() instead.
  void save(torch::serialize::OutputArchive& archive) const override;

  /// Restores the seed, the epoch and the start position; torch::load calls this. A loader that was
  /// prepared with this sampler gets the saved epoch and position too, and the saved seed unless it
  /// has a `.seed` of its own. Throws std::invalid_argument, and changes nothing, unless a sampler
  /// with the same order saved the archive.
  void load(torch::serialize::InputArchive& archive) override;

  /// Selects `epoch`, from 0 to kMaxSize. If that changes the epoch, the start position becomes 0.
  /// A loader that was prepared with this sampler acts as if its own set_epoch() were called.
  /// Throws std::invalid_argument if `epoch` is out of range, or if such a loader refuses it.
  void set_epoch(int64_t epoch);

  /// Sets the start position, from 0 to size(), and otherwise throws std::invalid_argument. A
  /// loader that was prepared with this sampler moves to `position` within the epoch of its next
  /// batch, and the sampler takes that epoch too.
  void seek(int64_t position);

  /// Returns the seed.
  uint64_t seed() const;

  /// Returns the sampler's epoch. It stays as it is when a prepared loader finishes an epoch.
  int64_t epoch() const;

  /// Returns the start position, which next() does not move.
  int64_t position() const;

  /// Returns the number of positions in an epoch. For an order of batches, they count batches.
  int64_t size() const { return order_->info().size; }

  /// Returns the order, which is never null.
  const std::shared_ptr<const Order>& order() const { return order_; }

 private:
  friend class BatchSamplerShard;
  friend struct LoaderCore;

  /// How far next() has come in this copy. Copies do not share it.
  struct Reading {
    bool begun = false;
    int64_t position = 0;
  };

  /// Returns `reading_`, after calling reset() if reading has not begun.
  Reading& reading();
  std::vector<size_t> indices(int64_t position, int64_t count);

  std::shared_ptr<const Order> order_;
  std::shared_ptr<struct Steering> steering_;
  Reading reading_;
  std::shared_ptr<class EpochReader> reader_;
};

/// A sampler that shuffles a dataset anew in each epoch.
///
/// ```cpp
/// samestep::SeedableRandomSampler sampler(/*size=*/1000, /*seed=*/42);
/// const auto first = sampler.next(8);
/// sampler.set_epoch(1);
/// assert(sampler.next(8) != first);
/// sampler.set_epoch(0);
/// assert(sampler.next(8) == first);
/// ```
class SeedableRandomSampler : public OrderSampler {
 public:
  /// Makes a sampler over `size` samples. random_order() gives the ranges and errors of `size` and
  /// `options`, and OrderSampler the default of `seed`.
  explicit SeedableRandomSampler(int64_t size, std::optional<uint64_t> seed = std::nullopt,
                                 const RandomOrderOptions& options = {})
      : OrderSampler(random_order(size, options), seed) {}
};

/// A sampler that draws each sample with a probability in proportion to its weight.
///
/// ```cpp
/// samestep::WeightedSampler sampler(torch::tensor({0.0, 1.0, 0.0}), /*num_samples=*/2);
/// assert(sampler.next(2) == std::vector<size_t>({1, 1}));
/// ```
class SAMESTEP_API WeightedSampler : public OrderSampler {
 public:
  /// Makes a sampler that draws `num_samples` times in each epoch. `weights` is a flat tensor of
  /// real numbers on any device, with one weight for each sample; any other tensor throws
  /// std::invalid_argument. weighted_order() gives the other ranges and errors, and OrderSampler
  /// the default of `seed`.
  WeightedSampler(const at::Tensor& weights, int64_t num_samples, bool replacement = true,
                  std::optional<uint64_t> seed = std::nullopt);

  /// Makes the same sampler from a vector of weights.
  WeightedSampler(const std::vector<double>& weights, int64_t num_samples, bool replacement = true,
                  std::optional<uint64_t> seed = std::nullopt)
      : OrderSampler(weighted_order(weights, num_samples, replacement), seed) {}
};

/// A sampler that mixes several sources in fixed proportions. Its indices refer to one dataset that
/// holds the sources one after another.
///
/// ```cpp
/// samestep::MixtureSampler sampler(/*sizes=*/{900, 100}, /*weights=*/{1, 1}, /*num_samples=*/10);
/// const std::vector<size_t> indices = *sampler.next(10);
/// assert(std::ranges::count_if(indices, [](size_t index) { return index >= 900; }) == 5);
/// ```
class MixtureSampler : public OrderSampler {
 public:
  /// Makes a sampler with `num_samples` positions in each epoch, from one size and one weight
  /// for each source. mixture_order() gives the ranges and errors, and OrderSampler the
  /// default of `seed`.
  MixtureSampler(const std::vector<int64_t>& sizes, const std::vector<double>& weights,
                 int64_t num_samples, std::optional<uint64_t> seed = std::nullopt)
      : OrderSampler(mixture_order(sizes, weights, num_samples), seed) {}

  /// Makes the sampler of a run that began with `initial_sizes` and `weights`, and whose sources
  /// have since grown to `sizes`.
  MixtureSampler(const std::vector<int64_t>& sizes, const std::vector<double>& weights,
                 int64_t num_samples, std::optional<uint64_t> seed,
                 const std::vector<int64_t>& initial_sizes)
      : OrderSampler(mixture_order(sizes, weights, num_samples, initial_sizes), seed) {}
};

/// A sampler that makes batches of samples of similar length, each within a budget of
/// tokens. Its order is an order of batches: a position holds a whole batch, so size() and
/// seek() count batches.
///
/// ```cpp
/// samestep::TokenBudgetBatchSampler sampler(/*lengths=*/{5, 90, 7, 80}, /*max_tokens=*/200);
/// assert(sampler.size() == 2);
/// assert(sampler.next(1)->size() == 2);
/// ```
class TokenBudgetBatchSampler : public OrderSampler {
 public:
  /// Makes a sampler from the length of each sample. token_budget_order() gives the ranges and
  /// errors, and OrderSampler the default of `seed`.
  TokenBudgetBatchSampler(const std::vector<int64_t>& lengths, int64_t max_tokens,
                          std::optional<uint64_t> seed = std::nullopt)
      : OrderSampler(token_budget_order(lengths, max_tokens), seed) {}
};

}  // namespace samestep
