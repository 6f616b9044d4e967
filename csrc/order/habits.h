// Notices ways of using a loader that are reproducible in themselves, but are rarely what the
// program meant. Each keeps its bits and gets a warning, whose text serves both languages.
#pragma once

#include <vector>

#include "order/progress.h"

namespace samestep {

/// Watches one loader, and compares it with the others in this process. It gives each warning once.
/// One object serves one thread at a time; different objects may be used side by side.
class Habits {
 public:
  /// `shuffler` tells apart loaders that have one implicit seed but are meant to be alike or
  /// independent, such as simulated ranks, or loaders that each have a generator of their own.
  explicit Habits(std::string shuffler) : shuffler_(std::move(shuffler)) {}

  /// A pass begins at `epoch` and `start`, in steps of `step_size` positions. Returns a warning if
  /// it continues one that zip() cut short.
  std::optional<std::string> begin_pass(int64_t epoch, int64_t start, int64_t step_size);
  /// The pass has handed out `count` steps. It is enough to call this for the first two, and for
  /// the one that has `ended` the epoch.
  void handed(int64_t count, bool ended);
  /// A shuffle under an implicit seed is about to hand out the first batch of `start`'s epoch.
  /// Returns a warning if this is the loader's first batch, and another loader has given the same.
  std::optional<std::string> begin_shuffle(const State& start);
  /// A whole epoch of `size` positions had no step, because drop_last dropped them all. Returns a
  /// warning the first time. Throws std::invalid_argument once that has happened so often that the
  /// caller can only be waiting for a batch.
  std::optional<std::string> empty_epoch(int64_t size);

  /// The program has seeded itself anew, so it means to repeat any earlier shuffle.
  static void forget_shuffles();

  /// When a pass handed out its first two steps and its last, on a clock that all loaders share,
  /// and how many it had in all.
  struct Rhythm {
    int64_t first = 0;
    int64_t second = 0;
    int64_t last = 0;
    int64_t steps = 0;
  };

 private:
  std::string shuffler_;
  /// The last pass: where it began, its step size and its rhythm.
  Cursor start_;
  int64_t step_size_ = 1;
  Rhythm rhythm_;
  bool handed_any_ = false;
  bool warned_of_zip_ = false;
  int64_t empty_epochs_ = 0;
};

/// The warning for `what`, such as "dataset index 5", having given two results under one key.
std::string unrepeatable(std::string_view what);

}  // namespace samestep
