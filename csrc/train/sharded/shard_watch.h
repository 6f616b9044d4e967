// Notices an optimizer that sums over its own part of a sharded tensor, as if that were the whole.
// What it then computes depends on the number of ranks. Sums over a DTensor are no fault, because
// the Python package makes them on the whole tensor.
//
// Each thread has at most one watch. It cannot see into fused kernels.
#pragma once

#include <ATen/core/Tensor.h>

namespace samestep {

/// Starts to watch this thread's ops on these shards.
void watch_update(const std::vector<at::Tensor>& shards);

/// Ends the watch, and returns the first op that has summed over a shard, if any.
std::optional<std::string> end_shard_watch();

}  // namespace samestep
