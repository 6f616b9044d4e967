// The changes that were made to a live run. A state holds them as one text, so that a resumed run
// and a replay get the samples that the run got. docs/formats.md gives that text's form.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/lists.h"

namespace samestep {

/// One change, which took effect at `position` of `epoch`.
struct Change {
  enum class Kind : uint8_t {
    /// `numbers` are the epoch and the position that the cursor was moved to.
    Seek,
    /// `numbers` are the sizes of a mixture's sources, and `weights` their weights.
    Mix,
    /// `numbers` holds the positions in a step.
    Batch,
    /// `numbers` holds 1 if steps run on into the next epoch from here, and 0 if they no longer do.
    Across,
  };

  Kind kind = Kind::Seek;
  int64_t epoch = 0;
  int64_t position = 0;
  std::vector<int64_t> numbers = {};
  std::vector<double> weights = {};

  bool after(int64_t other_epoch, int64_t other_position) const {
    return std::pair(epoch, position) > std::pair(other_epoch, other_position);
  }
  /// The change in a sentence, for people.
  std::string describe() const;
  bool operator==(const Change&) const = default;
};

/// A loader's changes, in the sequence in which they were made.
class History {
 public:
  /// Reads what text() has written. Throws std::invalid_argument, with only a reason, if it cannot.
  static History parse(std::string_view changes);
  const std::string& text() const { return text_; }
  const std::vector<Change>& changes() const { return changes_; }
  std::vector<std::string> describe() const { return transformed(changes_, &Change::describe); }
  /// Where the changes of one kind are in changes().
  const std::vector<size_t>& of_kind(Change::Kind kind) const {
    return by_kind_[static_cast<size_t>(kind)];
  }
  /// A hash of the first `count` changes, and one of all. Callers compare these instead of the
  /// changes, so that a step takes no longer in a run that has had thousands of them.
  uint64_t hash(size_t count) const { return count == 0 ? 0 : hashes_[count - 1]; }
  uint64_t hash() const { return hash(changes_.size()); }

  /// Records a change, unless it only repeats the one in force. Returns whether it was recorded. A
  /// run that has gone back is taking another course, so later changes of that kind are dropped.
  bool add(Change change);

  /// The positions in a step, if they were ever set.
  std::optional<int64_t> global_batch() const;
  /// Whether the step that held this position could run on into the next epoch.
  bool across(int64_t epoch, int64_t position) const;

 private:
  void append(Change change);

  std::vector<Change> changes_;
  std::string text_;
  std::array<std::vector<size_t>, 4> by_kind_;
  std::vector<uint64_t> hashes_;
};

}  // namespace samestep
