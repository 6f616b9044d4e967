// Shard arithmetic: which positions each rank takes in each step of a pass.
#pragma once

#include <samestep/order/order.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace samestep {

/// What becomes of a last step that the order does not fill.
enum class Tail : uint8_t { Keep, Drop, Pad };

/// A step is `slots` batches of `batch_size` positions. Plain iteration has one slot for each rank.
struct Layout {
  int64_t batch_size = 1;
  int64_t slots = 1;
  int64_t ranks = 1;
  int64_t rank = 0;
  Tail tail = Tail::Keep;

  int64_t step_size() const { return batch_size * slots; }
};

struct ShardRules {
  int64_t batch_size = 1;
  int64_t ranks = 1;
  int64_t rank = 0;
  bool drop_last = false;
  bool even_batches = true;
  bool split_batches = false;
};

/// Where a position is a whole batch, each rank takes one a step, and only whole batches are dealt.
ShardRules rules_for(std::string_view who, bool batched, ShardRules rules);

/// The layout of plain iteration. `who` names the caller in errors.
Layout batch_layout(std::string_view who, const ShardRules& rules);

/// The layout of steps(), which pads nothing.
Layout step_layout(const ShardRules& rules, int64_t global_batch_size);

/// The global batch size of a step of so many micro-batches.
int64_t global_batch_of(const ShardRules& rules, int64_t micro_batches);

/// Slots [begin, end).
struct Run {
  int64_t begin = 0;
  int64_t end = 0;
};

/// A rank's slots. Rank 0 always has slot 0.
Run run_of(int64_t slots, int64_t ranks, int64_t rank);

/// One batch: `count` positions, of which the first `real` are not padding.
struct Part {
  int64_t slot = 0;
  int64_t position = 0;
  int64_t count = 0;
  int64_t real = 0;
};

/// One pass over positions [start, size).
class Plan {
 public:
  Plan(const Layout& layout, int64_t size, int64_t start);

  const Layout& layout() const { return layout_; }
  int64_t size() const { return size_; }
  int64_t steps() const { return steps_; }
  int64_t position(int64_t step) const { return start_ + (step * layout_.step_size()); }
  /// Where the cursor stands once `step` is handed out.
  int64_t end(int64_t step) const { return step + 1 >= steps_ ? size_ : position(step + 1); }

  /// The steps in which `rank` has a part: all, or all but the last.
  int64_t steps_of(int64_t rank) const;
  /// Whether every rank has a part in every step.
  bool even() const { return steps_of(layout_.ranks - 1) == steps_; }

  /// This rank's batches in a step.
  std::vector<Part> parts(int64_t step) const;

 private:
  Layout layout_;
  int64_t size_;
  int64_t start_;
  int64_t steps_;
};

/// Appends the indices of `count` positions. Positions from `size` on wrap to the order's start.
void append_indices(EpochOrder& order, int64_t size, int64_t position, int64_t count,
                    std::vector<int64_t>& out);

/// Checks a request to see `count` positions again, and returns how many there are: the request is
/// cut where the order ends, or where its padding does.
int64_t replay_count(std::string_view who, const Layout& layout, int64_t size, int64_t position,
                     int64_t count);

}  // namespace samestep
