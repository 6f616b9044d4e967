#include "order/block_order.h"

#include <algorithm>

#include "order/key.h"
#include "order/permutation.h"

namespace samestep {
namespace {

class BlockPermutations final : public EpochOrder {
 public:
  BlockPermutations(int64_t size, int64_t block, int64_t blocks, uint64_t seed, int64_t epoch)
      : size_(size), block_(block), window_(block * blocks), seed_(seed), epoch_(epoch) {}

  void fill(int64_t start, int64_t count, int64_t* out) override {
    const int64_t whole_blocks = size_ / block_;
    while (count > 0) {
      const auto key = [&](int64_t slot) {
        return make_key(Purpose::Shuffle, seed_, epoch_, start / size_, slot);
      };
      const int64_t window = start % size_ / window_;
      const int64_t first = window * window_;
      const int64_t length = std::min(window_, size_ - first);
      const int64_t taken = std::min(count, first + length - (start % size_));
      Permutation(length, key(3 + window)).fill((start % size_) - first, taken, out);
      // The blocks' edges move with the epoch. So neighbours do not always share a window, and the
      // samples that fill no whole block, which come last, are not always the same.
      const auto shift = static_cast<int64_t>(uniform_below(key(2), static_cast<uint64_t>(size_)));
      const Permutation blocks(std::max<int64_t>(whole_blocks, 1), key(1));
      for (int64_t i = 0; i < taken; ++i) {
        const int64_t place = first + out[i];
        const int64_t block = place / block_;
        const int64_t moved = block < whole_blocks ? (blocks(block) - block) * block_ : 0;
        out[i] = (place + moved + shift) % size_;
      }
      start += taken;
      count -= taken;
      out += taken;
    }
  }

 private:
  int64_t size_;
  int64_t block_;
  int64_t window_;
  uint64_t seed_;
  int64_t epoch_;
};

}  // namespace

std::unique_ptr<EpochOrder> block_permutations(int64_t size, int64_t block, int64_t blocks,
                                               uint64_t seed, int64_t epoch) {
  return std::make_unique<BlockPermutations>(size, block, blocks, seed, epoch);
}

}  // namespace samestep
