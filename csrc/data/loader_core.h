// What a prepared loader and its passes share.
#pragma once

#include "data/metrics.h"
#include "data/workers.h"
#include "order/epoch_reader.h"
#include "order/plan.h"
#include "order/progress.h"

namespace samestep {

struct LoaderCore {
  /// Collective. Throws std::invalid_argument on all ranks if their options or orders differ.
  LoaderCore(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
             Group ranks, const PrepareOptions& options);

  const OrderInfo& info() const { return sampler.order()->info(); }
  std::shared_ptr<EpochReader> reader(uint64_t seed, int64_t epoch) {
    return EpochReader::reuse(reader_, sampler.order(), seed, epoch);
  }
  /// The job that fetches `count` positions of the reader's epoch.
  Job job(EpochReader& from, int64_t position, int64_t count) const;
  /// The same for a request to see positions again, which it checks in the name of `who`.
  Job replay(std::string_view who, int64_t epoch, int64_t position, std::optional<int64_t> count);
  void to_device(const detail::AnyBatch& batch) const;

  Group group;
  OrderSampler sampler;
  ShardRules rules;
  /// The layout of plain iteration.
  Layout layout;
  /// The sampler holds it too, so that its set_epoch() and seek() can steer the loader.
  std::shared_ptr<Progress> progress;
  Workers workers;
  Handed last;

 private:
  std::shared_ptr<EpochReader> reader_;
};

/// Begins a pass of steps, or else of plain batches.
std::shared_ptr<detail::Pass> make_pass(std::shared_ptr<LoaderCore> core, const Layout& layout,
                                        bool steps);

}  // namespace samestep
