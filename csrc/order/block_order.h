// The "block" order, which keeps reads local.
#pragma once

#include <samestep/order/order.h>

namespace samestep {

/// One epoch of `size` samples. It shuffles blocks of `block` neighbours, and then the samples
/// within each window of `blocks` of those. A longer epoch is one such permutation after another.
std::unique_ptr<EpochOrder> block_permutations(int64_t size, int64_t block, int64_t blocks,
                                               uint64_t seed, int64_t epoch);

}  // namespace samestep
