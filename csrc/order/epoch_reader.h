// Reads the indices of one epoch of an order, for samplers and loaders of both languages.
#pragma once

#include <samestep/order/order.h>

#include <mutex>

#include "base/memory.h"

namespace samestep {

/// An order at one seed and epoch. Threads may share it. It opens the epoch only at the first read,
/// since opening can be costly: a weighted order sorts its samples.
class EpochReader {
 public:
  EpochReader(std::shared_ptr<const Order> order, uint64_t for_seed, int64_t for_epoch)
      : seed(for_seed), epoch(for_epoch), order_(std::move(order)) {}

  /// Makes `last` read this seed and epoch, and returns it. A reader that already does is kept, so
  /// that many short passes over one epoch shuffle it only once.
  static std::shared_ptr<EpochReader> reuse(std::shared_ptr<EpochReader>& last,
                                            const std::shared_ptr<const Order>& order,
                                            uint64_t seed, int64_t epoch) {
    if (!last || last->seed != seed || last->epoch != epoch) {
      last = std::make_shared<EpochReader>(order, seed, epoch);
    }
    return last;
  }

  /// Appends the indices of `count` positions to `out`, and returns that. Positions past the end of
  /// the epoch are padding, and wrap around to its start.
  std::vector<int64_t> read(int64_t position, int64_t count, std::vector<int64_t> out = {}) {
    require_memory("batch", count, sizeof(int64_t), "Ask for fewer indices at a time.");
    const std::scoped_lock lock(mutex_);
    if (!opened_) {
      opened_ = order_->open(seed, epoch);
    }
    while (count > 0) {
      const int64_t first = position % order_->info().size;
      const int64_t taken = std::min(count, order_->info().size - first);
      const size_t held = out.size();
      out.resize(held + static_cast<size_t>(opened_->width(first, taken)));
      opened_->fill(first, taken, out.data() + held);
      position += taken;
      count -= taken;
    }
    return out;
  }

  const uint64_t seed;
  const int64_t epoch;

 private:
  std::shared_ptr<const Order> order_;
  std::mutex mutex_;
  std::unique_ptr<EpochOrder> opened_;
};

}  // namespace samestep
