// Holds everything that a prepared C++ loader consists of.
#pragma once

#include "data/loader/metrics.h"
#include "data/loader/workers.h"
#include "data/streams/stream_reader.h"
#include "distributed/digest_comparison.h"
#include "order/live_order.h"
#include "order/plan.h"
#include "order/progress.h"

namespace samestep {

/// The object behind a LoaderBase. The loader's copies and its passes share it, so a pass stays
/// valid even if the loader that began it is destroyed.
struct LoaderCore {
  /// Collective. Throws std::invalid_argument on all ranks if their options or orders differ.
  LoaderCore(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
             Group ranks, const PrepareOptions& options);

  const OrderInfo& info() const { return sampler.order()->info(); }

  Identity identity() const;
  /// Throws std::invalid_argument unless the loader can load `state`. Returns any warning.
  std::optional<std::string> check(const State& state);

  /// Takes a state that check() has accepted. `global_batch` is as in Progress::load().
  void load(const State& state, int64_t global_batch);

  /// Workers::set_epoch(), with this loader's kernels.
  void set_dataset_epoch(int64_t epoch) { workers.set_epoch(epoch, progress->portable()); }

  /// The positions in an epoch. Throws std::invalid_argument for a stream that does not know.
  int64_t epoch_size() const;

  /// Brings the order in line with the changes that `progress` holds.
  void follow_changes() { follow_changes(order_); }

  /// Returns the job that fetches `count` positions, and with `across` those of later epochs too.
  Job job(uint64_t seed, int64_t epoch, int64_t position, int64_t count, bool across);

  /// Warns of the samples that a fetch has skipped, or throws if there have been too many.
  void note_skips(const Job& job, const Remarks& remarks, bool replay);

  /// Returns the job for batch_at() or indices_at(), after checking their arguments. `who` names
  /// the caller in errors.
  Job replay(std::string_view who, int64_t epoch, int64_t position, std::optional<int64_t> count);

  /// Moves the batch's tensors to the group's device.
  void to_device(const detail::AnyBatch& batch) const;

  Group group;
  OrderSampler sampler;
  ShardRules rules;
  /// The layout of plain iteration.
  Layout layout;
  /// The seed and the cursor. The sampler has a weak pointer to it, through which its set_epoch(),
  /// seek() and load() move the loader.
  std::shared_ptr<Progress> progress;
  Workers workers;
  /// For a stream, what reads it, and what compares its rows with those of the other ranks. The
  /// reader uses the workers' dataset, so it must be destroyed first.
  std::unique_ptr<StreamReader> stream;
  DigestComparison comparison{nullptr, ""};
  /// What was handed out last, from which gather_for_metrics() knows the padding.
  Handed last;
  /// PrepareOptions::check.
  bool checks;
  /// How many passes are open, and what a reducer keeps alive until there is none.
  std::atomic<int64_t> open_passes = 0;
  std::shared_ptr<void> during_passes;

 private:
  /// Collective. Makes the reader of a stream, and probes it.
  void start_stream(std::optional<size_t> dataset_size);

  /// Collective. Throws unless the samples follow from index and key, alike on all ranks. It also
  /// takes the digests by which a state knows its data.
  void check_samples(int64_t epoch);

  /// Fetches a job's one sample twice. `index` and `epoch` go into its label.
  SampleDigests digests_of(const Job& job, int64_t index, int64_t epoch);

  /// Does that for the samples by which a state knows its data, with the portable kernels or not.
  std::vector<SampleDigests> sampled_digests(int64_t epoch, bool portable);

  void follow_changes(LiveOrder& order) const {
    progress->with_history([&](const History& history) { order.follow(history); });
  }

  /// The order for passes, and one for replays of other epochs, which thus do not make a pass
  /// shuffle its own epoch again.
  LiveOrder order_;
  LiveOrder past_;
  /// It is set with OnError::Skip.
  std::optional<Skips> skips_;
};

/// Gives the warning, if there is one.
inline void warn_of(const std::optional<std::string>& warning) {
  if (warning) {
    TORCH_WARN(*warning);
  }
}

/// Begins a pass with that layout. `steps` tells a pass of steps() from one of plain iteration.
std::shared_ptr<detail::Pass> make_pass(std::shared_ptr<LoaderCore> core, const Layout& layout,
                                        bool steps);

}  // namespace samestep
