// An order as a prepared loader reads it: under the run's changes, and across epochs.
#pragma once

#include "order/epoch_reader.h"
#include "order/history.h"
#include "order/skips.h"

namespace samestep {

/// It keeps the reader of the last epoch, so that each read does not open that epoch again. Threads
/// may share it.
class LiveOrder {
 public:
  explicit LiveOrder(std::shared_ptr<const Order> order) : order_(std::move(order)) {}

  std::shared_ptr<const Order> order() const;

  /// Puts the order under these changes. Throws std::invalid_argument, and stays as it is, if they
  /// do not fit it.
  void follow(const History& history);

  /// Appends the indices of `count` positions to `out`, and returns that. Past the epoch's end they
  /// are padding or, with `across`, the next epoch's.
  std::vector<int64_t> read(uint64_t seed, int64_t epoch, int64_t position, int64_t count,
                            bool across, std::vector<int64_t> out = {});

  /// The spares of the stretch that starts at `first`; see skips.h.
  std::vector<int64_t> spares(uint64_t seed, int64_t epoch, int64_t first);

 private:
  mutable std::recursive_mutex mutex_;
  std::shared_ptr<const Order> order_;
  /// The hash of what follow() was last given. The order may have come with changes of its own.
  std::optional<uint64_t> changes_;
  std::shared_ptr<EpochReader> reader_;
};

}  // namespace samestep
