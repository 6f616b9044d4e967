// The cursor: what a loader has handed to its caller. Equal on all ranks. Not thread-safe.
#pragma once

#include <cstdint>
#include <optional>

namespace samestep {

struct Place {
  int64_t epoch = 0;
  int64_t position = 0;
  /// Whether `position` is the end of the epoch.
  bool ended = false;

  bool operator==(const Place&) const = default;
};

class Cursor {
 public:
  /// What a state holds.
  const Place& place() const { return place_; }
  /// Where the next batch comes from.
  Place next() const { return place_.ended ? Place{.epoch = place_.epoch + 1} : place_; }

  /// Where a new pass starts, or nothing if the pass is empty. With `rewind`, as for evaluation, it
  /// starts at 0 unless a state was just loaded.
  std::optional<Place> begin_pass(bool rewind);

  /// Records that everything before `place` has been handed out.
  void advance(const Place& place);

  /// Starts `epoch` from 0. Between load() and the next batch, the loaded epoch keeps its position
  /// and an earlier one is an error.
  void set_epoch(int64_t epoch);

  void load(const Place& place);

 private:
  Place place_;
  std::optional<Place> loaded_;
  /// The caller asked for an epoch that the loaded state had finished.
  bool next_pass_empty_ = false;
};

}  // namespace samestep
