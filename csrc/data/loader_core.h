// What a prepared loader and its passes share.
#pragma once

#include "data/metrics.h"
#include "data/workers.h"
#include "order/cursor.h"
#include "order/plan.h"

namespace samestep {

struct LoaderCore {
  LoaderCore(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
             Group ranks, const PrepareOptions& options);

  const OrderInfo& info() const { return sampler.order()->info(); }
  /// After following any set_epoch() or seek() on the sampler.
  Cursor& cursor();
  /// Kept for the last epoch asked for, so that short passes do not shuffle again.
  std::shared_ptr<EpochOrder> open(int64_t epoch);
  Job job(EpochOrder& order, int64_t epoch, int64_t position, int64_t count) const;
  Job replay(std::string_view who, int64_t epoch, int64_t position, std::optional<int64_t> count);
  void to_device(const detail::AnyBatch& batch) const;
  void check(const State& state) const;
  void load(const State& state);
  /// Warns if it is not the one that a loaded checkpoint was saved with.
  void use_global_batch(int64_t size);

  Group group;
  OrderSampler sampler;
  ShardRules rules;
  uint64_t seed;
  bool explicit_seed;
  Workers workers;
  std::optional<Handed> last;
  /// That of the last pass or checkpoint; 0 before either.
  int64_t global_batch = 0;
  bool global_batch_loaded = false;

 private:
  void agree_with_peers();

  Cursor cursor_;
  int64_t epochs_followed_ = 0;
  int64_t seeks_followed_ = 0;
  std::shared_ptr<EpochOrder> opened_;
  std::pair<uint64_t, int64_t> opened_for_;
};

std::shared_ptr<detail::Pass> make_pass(std::shared_ptr<LoaderCore> core, const Layout& layout,
                                        bool steps);

}  // namespace samestep
