#include "order/live_order.h"

#include "order/mixture_order.h"

namespace samestep {

std::shared_ptr<const Order> LiveOrder::order() const {
  const std::scoped_lock lock(mutex_);
  return order_;
}

void LiveOrder::follow(const History& history) {
  const std::scoped_lock lock(mutex_);
  if (history.hash() != changes_) {
    const auto changed = remixed(order_, history);
    if (std::exchange(order_, changed) != changed) {
      reader_.reset();
    }
    changes_ = history.hash();
  }
}

std::vector<int64_t> LiveOrder::read(uint64_t seed, int64_t epoch, int64_t position, int64_t count,
                                     bool across, std::vector<int64_t> out) {
  const std::scoped_lock lock(mutex_);
  if (!across) {
    return EpochReader::reuse(reader_, order_, seed, epoch)->read(position, count, std::move(out));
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

std::vector<int64_t> LiveOrder::spares(uint64_t seed, int64_t epoch, int64_t first) {
  const std::scoped_lock lock(mutex_);
  std::vector<int64_t> spares = spare_positions(seed, epoch, first, order_->info().size);
  for (int64_t i = 0; int64_t& spare : spares) {
    const auto drawn = draw_from_mixture(*order_, spare_key(seed, epoch, first, i++), epoch, first);
    spare = drawn ? *drawn : read(seed, epoch, spare, 1, false)[0];
  }
  return spares;
}

}  // namespace samestep
