// An order as a prepared loader reads it: under the run's changes, and across epochs.
#pragma once

#include "order/epoch_reader.h"
#include "order/history.h"
#include "order/mixture_order.h"
#include "order/skips.h"

namespace samestep {

/// It keeps the reader of the last epoch, so that each read does not open that epoch again. Threads
/// may share it.
class LiveOrder {
 public:
  explicit LiveOrder(std::shared_ptr<const Order> order) : order_(std::move(order)) {}

  std::shared_ptr<const Order> order() const {
    const std::scoped_lock lock(mutex_);
    return order_;
  }

  /// Puts the order under these changes. Throws std::invalid_argument, and stays as it is, if they
  /// do not fit it.
  void follow(const History& history) {
    const std::scoped_lock lock(mutex_);
    if (history.hash() != changes_) {
      const auto changed = remixed(order_, history);
      if (std::exchange(order_, changed) != changed) {
        reader_.reset();
      }
      changes_ = history.hash();
    }
  }

  /// Appends the indices of `count` positions to `out`, and returns that. Past the epoch's end they
  /// are padding or, with `across`, the next epoch's.
  std::vector<int64_t> read(uint64_t seed, int64_t epoch, int64_t position, int64_t count,
                            bool across, std::vector<int64_t> out = {}) {
    const std::scoped_lock lock(mutex_);
    if (!across) {
      return EpochReader::reuse(reader_, order_, seed, epoch)
          ->read(position, count, std::move(out));
    }
    require_memory("batch", count, sizeof(int64_t), "Ask for fewer indices at a time.");
    const int64_t size = order_->info().size;
    while (count > 0) {
      const auto [own_epoch, first] = wrapped(epoch, position, size);
      const int64_t taken = std::min(count, size - first);
      out = read(seed, own_epoch, first, taken, false, std::move(out));
      position += taken;
      count -= taken;
    }
    return out;
  }

  /// The spares of the stretch that starts at `first`; see skips.h.
  std::vector<int64_t> spares(uint64_t seed, int64_t epoch, int64_t first) {
    const std::scoped_lock lock(mutex_);
    std::vector<int64_t> spares = spare_positions(seed, epoch, first, order_->info().size);
    for (int64_t i = 0; int64_t& spare : spares) {
      const auto drawn =
          draw_from_mixture(*order_, spare_key(seed, epoch, first, i++), epoch, first);
      spare = drawn ? *drawn : read(seed, epoch, spare, 1, false)[0];
    }
    return spares;
  }

 private:
  mutable std::recursive_mutex mutex_;
  std::shared_ptr<const Order> order_;
  /// The hash of what follow() was last given. The order may have come with changes of its own.
  std::optional<uint64_t> changes_;
  std::shared_ptr<EpochReader> reader_;
};

}  // namespace samestep
