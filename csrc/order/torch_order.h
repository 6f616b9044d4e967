// The "torch" order: what torch.randperm and torch.randint give on a CPU generator.
#pragma once

#include <samestep/order/order.h>

namespace samestep {

/// From this size on, torch.randperm uses another algorithm: the inside-out shuffle,
/// on 64-bit draws.
inline constexpr int64_t kTorchThreshold = 214'748'364;

/// The bytes that each entry takes in the table of a permutation of `size`.
constexpr int64_t torch_index_bytes(int64_t size) {
  return size <= (int64_t{1} << 32) ? 4 : 8;
}

/// What successive calls of torch.randperm(size) give on one generator, joined end to end. As in
/// torch, only the low 32 bits of the seed count.
std::unique_ptr<EpochOrder> torch_permutations(int64_t size, uint64_t seed);

/// What successive draws of torch.randint(size) give on one generator.
std::unique_ptr<EpochOrder> torch_draws(int64_t size, uint64_t seed);

}  // namespace samestep
