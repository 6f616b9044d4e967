// Notices sums over the shards of a tensor between a step and the end of its update. Each rank adds
// up its own shard first, so the rounding of such a sum depends on the number of ranks. That is a
// fault only once it reaches the weights: a norm that is merely logged does no harm.
//
// Each thread has at most one watch. It cannot see into fused kernels.
#pragma once

#include <ATen/core/Tensor.h>

namespace samestep {

/// Starts to watch this thread's ops on these shards of gradients, in place of any earlier watch.
void watch_gradient_shards(const std::vector<at::Tensor>& gradients);

/// Tells the watch that the ops which follow are those of the optimizer `name`, which updates these
/// shards of parameters.
void watch_update(const std::string& name, const std::vector<at::Tensor>& parameters);

/// Ends the watch, if there is one. Returns a warning if the gradients were changed after a sum
/// over a sharded tensor, or if the optimizer made such a sum. `gradients` are the shards that an
/// update is about to use, which may be new ones.
std::optional<std::string> end_shard_watch(const std::vector<at::Tensor>& gradients = {});

}  // namespace samestep
