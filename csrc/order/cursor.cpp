#include "order/cursor.h"

#include <samestep/order/order.h>

#include <utility>

#include "order/error.h"

namespace samestep {

std::optional<Place> Cursor::begin_pass(bool rewind) {
  if (std::exchange(next_pass_empty_, false)) {
    return std::nullopt;
  }
  if (rewind && !loaded_ && !place_.ended) {
    place_.position = 0;
  }
  return next();
}

void Cursor::advance(const Place& place) {
  place_ = place;
  loaded_.reset();
  next_pass_empty_ = false;
}

void Cursor::set_epoch(int64_t epoch) {
  in_range("set_epoch", "epoch", epoch, 0, kMaxSize);
  if (loaded_ && epoch < loaded_->epoch) {
    fail(
        "set_epoch: epoch {} comes before the loaded state's epoch {}, so its samples would "
        "repeat. Start the epoch loop at loader.epoch.",
        epoch, loaded_->epoch);
  }
  place_ = loaded_ && epoch == loaded_->epoch ? *loaded_ : Place{.epoch = epoch};
  next_pass_empty_ = place_.ended;
}

void Cursor::load(const Place& place) {
  advance(place);
  loaded_ = place;
}

}  // namespace samestep
