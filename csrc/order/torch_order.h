// The "torch" order: what torch.randperm and torch.randint give on a CPU generator.
#pragma once

#include <samestep/order/order.h>

namespace samestep {

/// From this size on, torch.randperm shuffles inside-out on 64-bit draws.
inline constexpr int64_t kTorchThreshold = 214'748'364;

/// Bytes that each index of a permutation of `size` takes.
constexpr int64_t torch_index_bytes(int64_t size) {
  return size <= (int64_t{1} << 32) ? 4 : 8;
}

/// Successive permutations of `size` from one generator. Only the seed's low 32 bits count.
std::unique_ptr<EpochOrder> torch_permutations(int64_t size, uint64_t seed);

/// Successive draws below `size`.
std::unique_ptr<EpochOrder> torch_draws(int64_t size, uint64_t seed);

}  // namespace samestep
