// Which of a stream's lanes fills each slot of a step. Positions count batches.
#pragma once

#include <cstdint>

#include "order/error.h"
#include "order/plan.h"

namespace samestep {

inline void check_lanes(const Layout& layout, int64_t lanes, bool steps) {
  in_range("prepare", "lanes", lanes, 1, 1 << 20);
  require(lanes % layout.ranks == 0,
          "prepare: the number of ranks must divide lanes; got {} ranks and {} lanes. Use a number "
          "of ranks that divides {}, or start a new run with lanes={}.",
          layout.ranks, lanes, lanes, ((lanes / layout.ranks) + 1) * layout.ranks);
  require(!steps || layout.slots % lanes == 0,
          "steps: lanes must divide the number of micro-batches; got {} lanes and {} "
          "micro-batches. Use a global_batch_size of {}.",
          lanes, layout.slots, ((layout.slots / lanes) + 1) * lanes * layout.batch_size);
}

/// In plain iteration lanes take turns; in steps() each has a fixed run of every step.
inline int64_t lane_of(const Layout& layout, int64_t lanes, bool steps, int64_t step_position,
                       int64_t slot) {
  return steps ? slot / (layout.slots / lanes) : (step_position + slot) % lanes;
}

}  // namespace samestep
