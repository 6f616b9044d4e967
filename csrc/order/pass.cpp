#include "order/pass.h"

#include <utility>

#include "base/error.h"

namespace samestep {

std::optional<Leg> Pass::next_leg() {
  const std::optional<Leg> last = leg_;
  leg_ = last ? progress_->follow(*last, reached_) : progress_->begin_pass(steps_);
  if (last && !leg_) {
    progress_->end_pass(last->id, /*peeked=*/false);
  }
  // For Progress a pass ends with its epoch, so across epochs one follows another.
  while (!leg_ && across()) {
    leg_ = progress_->begin_pass(steps_);
  }
  over_ = !leg_;
  if (leg_) {
    reached_ = {.epoch = leg_->epoch, .position = leg_->start};
    progress_->use_across(across());
  }
  return leg_;
}

void Pass::advance(int64_t position, bool ended, int64_t size) {
  if (!leg_) {
    return;
  }
  if (checks_ && ended && leg_->start == 0 && position > 0) {
    require(Plan(layout(), position, 0).steps() > 0,
            "samestep: drop_last leaves no batch: an epoch has {} positions, and one step needs "
            "{}. Turn drop_last off, use smaller batches or fewer ranks, or accept empty epochs "
            "with {}.",
            position, layout().step_size(), kCheckOff);
  }
  reached_ = {.epoch = leg_->epoch, .position = position, .ended = ended};
  if (across() && ended) {
    progress_->advance_across(leg_->id, position, size);
  } else {
    progress_->advance(leg_->id, position, ended);
  }
}

void Pass::close(int64_t handed, bool interrupted) {
  if (const std::optional<Leg> last = std::exchange(leg_, std::nullopt)) {
    progress_->end_pass(last->id, /*peeked=*/handed == 1, interrupted);
  }
  if (const int64_t number = std::exchange(number_, 0); number > 0) {
    progress_->leave_pass(number, over_);
  }
}

}  // namespace samestep
