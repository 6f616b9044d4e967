// One loop over a loader, as far as the cursor is concerned. The C++ and the Python loader both
// drive this class, and add only the fetching of batches.
#pragma once

#include <utility>

#include "base/error.h"
#include "order/plan.h"
#include "order/progress.h"

namespace samestep {

/// A loader makes a pass like this:
///
///     Pass pass(progress, layout, steps, checks);
///     while (const auto leg = pass.next_leg()) {
///       while (pass.owns_cursor() && a step of the epoch is left) {
///         fetch that step, under pass.layout();
///         pass.advance(its end, ...);
///         hand it to the caller, who may move the cursor;
///       }
///     }
///     pass.close(...);
///
/// Use it from one thread at a time. `progress` must outlive it.
class Pass {
 public:
  /// Opens the pass, which joins others; see joined_pass.h. `steps` tells steps() from plain
  /// iteration. With `checks`, an epoch that drop_last leaves without a step is an error.
  Pass(Progress& progress, const Layout& layout, bool steps, bool checks)
      : progress_(&progress),
        asked_(layout),
        steps_(steps),
        checks_(checks),
        number_(progress.open_pass()) {}

  /// The layout that was asked for, under any global batch that has been set since.
  Layout layout() const { return steps_ ? resized(asked_, progress_->steered_batch()) : asked_; }

  /// Call it before the first leg. It returns the warning of Progress::use_global_batch().
  std::optional<std::string> note_global_batch() {
    return progress_->use_global_batch(layout().step_size());
  }

  /// The next leg, or nothing if the pass is over. Ask even after an epoch's last step, since the
  /// caller may have moved the cursor back during it. A pass across epochs is never over.
  std::optional<Leg> next_leg() {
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

  /// Whether the cursor is still where the present leg left it.
  bool owns_cursor() const { return leg_ && progress_->owns(leg_->id); }

  /// Records that everything before `position` has been handed out, and whether that has `ended`
  /// the epoch. The epoch's `size` is needed only for a step that has run on into the next.
  void advance(int64_t position, bool ended, int64_t size) {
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

  /// Ends the pass, whether it is over or the caller has left it after `handed` steps.
  /// `interrupted` is as in Progress::end_pass(). A second call does nothing.
  void close(int64_t handed, bool interrupted) {
    if (const std::optional<Leg> last = std::exchange(leg_, std::nullopt)) {
      progress_->end_pass(last->id, /*peeked=*/handed == 1, interrupted);
    }
    if (const int64_t number = std::exchange(number_, 0); number > 0) {
      progress_->leave_pass(number, over_);
    }
  }

 private:
  bool across() const { return asked_.tail == Tail::Across; }

  Progress* progress_;
  Layout asked_;
  bool steps_;
  bool checks_;
  /// What Progress::open_pass() has returned, or 0 after close().
  int64_t number_;
  /// The present leg, and how far it has come.
  std::optional<Leg> leg_;
  Cursor reached_;
  bool over_ = false;
};

}  // namespace samestep
