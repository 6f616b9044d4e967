// Shard arithmetic: which positions each rank takes in each step of a pass.
#pragma once

#include <samestep/order/order.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace samestep {

/// What becomes of a last step that the order does not fill: it is kept short, dropped, padded
/// with samples from the start of the order, or filled from the next epoch. In that last case a
/// position past the epoch's end counts on into the next.
enum class Tail : uint8_t { Keep, Drop, Pad, Across };

/// A step is `slots` batches of `batch_size` positions. Plain iteration has one slot for each rank.
struct Layout {
  int64_t batch_size = 1;
  int64_t slots = 1;
  int64_t ranks = 1;
  int64_t rank = 0;
  Tail tail = Tail::Keep;
  /// Whether slot k goes to rank k mod `ranks`. Otherwise each rank takes a range of slots.
  bool interleaved = false;

  /// The positions in a step, which is the global batch.
  int64_t step_size() const { return batch_size * slots; }
};

/// A loader's or a shard's options, as far as they decide who takes which positions.
struct ShardRules {
  /// Samples in a batch, as the caller gave it.
  int64_t batch_size = 1;
  int64_t ranks = 1;
  int64_t rank = 0;
  bool drop_last = false;
  bool even_batches = true;
  bool split_batches = false;
  /// Whether a batch sampler makes the batches, in which case `batch_size` means nothing.
  bool batched = false;
  /// The number of a stream's lanes, or 0 if it has none.
  int64_t lanes = 0;

  /// The positions that one batch takes. With a batch sampler or lanes, a position is
  /// a whole batch.
  int64_t batch_positions() const { return batched || lanes > 0 ? 1 : batch_size; }
};

// The next three functions throw std::invalid_argument if the rules are out of range or conflict.

/// The layout of a BatchSamplerShard. `who` names the caller in errors.
Layout batch_layout(std::string_view who, const ShardRules& rules);

/// The layout of plain iteration over a prepared loader. Unlike a shard's, it has no padding if
/// there is only one rank.
Layout loader_layout(ShardRules rules);

/// The layout of steps(), which pads nothing. Exactly one of the two sizes is given.
Layout step_layout(const ShardRules& rules, std::optional<int64_t> global_batch_size,
                   std::optional<int64_t> micro_batches = std::nullopt);

inline constexpr std::string_view kAcrossWithSetEpoch =
    "steps: a step across epochs holds samples of two, and a dataset with set_epoch() can be in "
    "only one. Leave across_epochs off, or let the dataset draw from its keyed generators instead.";

/// The layout of a pass of steps() whose global batch was set to `positions`, if it was.
Layout resized(Layout layout, std::optional<int64_t> positions);

/// The lane that fills `slot` of the step at `position`. In plain iteration the lanes take turns,
/// whereas in steps() each lane has the same range of slots in every step.
inline int64_t lane_of(const Layout& layout, int64_t lanes, bool steps, int64_t position,
                       int64_t slot) {
  return steps ? slot / (layout.slots / lanes) : (position + slot) % lanes;
}

/// The slots from `begin` up to, but not including, `end`.
struct SlotRange {
  int64_t begin = 0;
  int64_t end = 0;
};

/// The slots that `rank` takes of a step's `slots`. The ranks' ranges follow each other and differ
/// in length by at most one, so some are empty if there are more ranks than slots. Rank 0 always
/// has slot 0, which the reducer relies on.
SlotRange slots_of(int64_t slots, int64_t ranks, int64_t rank);

/// The slots that one rank takes of a step: `count` of them from `first`, `stride` apart.
struct Share {
  int64_t first = 0;
  int64_t stride = 1;
  int64_t count = 0;

  int64_t slot(int64_t index) const { return first + (index * stride); }
};

/// The share of `rank`. No rank has a larger one than rank 0.
Share share_of(const Layout& layout, int64_t rank);

/// One rank's batch in a step: `count` positions from `position`, of which the first `real` are not
/// padding. Positions at or past the end of the epoch are padding.
struct Part {
  int64_t slot = 0;
  int64_t position = 0;
  int64_t count = 0;
  int64_t real = 0;
};

/// The steps that cover positions [start, size) of an epoch. They are numbered from 0 at `start`.
class Plan {
 public:
  /// Throws std::invalid_argument unless 0 <= start <= size <= kMaxSize.
  Plan(const Layout& layout, int64_t size, int64_t start);

  const Layout& layout() const { return layout_; }
  int64_t size() const { return size_; }
  /// The number of steps, whether or not this rank has a part in each.
  int64_t steps() const { return steps_; }
  /// The first position of `step`.
  int64_t position(int64_t step) const { return start_ + (step * layout_.step_size()); }
  /// Where the cursor stands once `step` is handed out. After the last step that is the end of the
  /// epoch, even if a tail was dropped, or across epochs a position that may lie past that end.
  int64_t end(int64_t step) const {
    return step + 1 >= steps_ && layout_.tail != Tail::Across ? size_ : position(step + 1);
  }

  /// The number of steps in which `rank` has a part: all, all but a short last one, or none if the
  /// rank has no slot.
  int64_t steps_of(int64_t rank) const;
  /// Whether every rank has a part in every step. The last rank is the first to go without.
  bool even() const { return steps_of(layout_.ranks - 1) == steps_; }

  /// This rank's batches in `step`, by rising slot. Empty batches are left out.
  std::vector<Part> parts(int64_t step) const;

 private:
  Layout layout_;
  int64_t size_;
  int64_t start_;
  int64_t steps_;
};

/// Checks a request, such as that of batch_at(), to see `count` positions from `position` again in
/// an epoch of `size` positions. Returns how many of them exist: the request is cut where the order
/// or its padding ends. Throws, in the name of `who`, std::out_of_range for a position outside the
/// epoch and std::invalid_argument for a count below 1.
int64_t replay_count(const Layout& layout, std::string_view who, int64_t size, int64_t position,
                     int64_t count);

}  // namespace samestep
