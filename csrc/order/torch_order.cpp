// Fisher-Yates on MT19937, draw for draw as in torch. The departure: below the threshold a position
// is final after its own swap, so only as much of the permutation is made as has been asked for.
#include "order/torch_order.h"

#include <algorithm>
#include <array>
#include <optional>
#include <random>

#include "base/memory.h"

namespace samestep {
namespace {

// std::mt19937, but on 32-bit words, which refill twice as fast.
using Twister = std::mersenne_twister_engine<uint32_t, 32, 624, 397, 31, 0x9908B0DF, 11, 0xFFFFFFFF,
                                             7, 0x9D2C5680, 15, 0xEFC60000, 18, 1812433253>;

/// The generator's words, with a way to go to any of them.
class Words {
 public:
  explicit Words(uint64_t seed) : seed_(static_cast<uint32_t>(seed)), twister_(seed_) {}

  void seek(uint64_t index) {
    if (index < index_) {
      twister_.seed(seed_);
      index_ = 0;
    }
    twister_.discard(index - index_);
    index_ = index;
  }

  uint32_t next() {
    ++index_;
    return twister_();
  }

  uint64_t next_wide() {
    const uint64_t high = next();
    return (high << 32) | next();
  }

 private:
  uint32_t seed_;
  Twister twister_;
  uint64_t index_ = 0;
};

/// Swap partners are drawn this far ahead, so that their cache lines arrive in time.
constexpr int64_t kAhead = 64;
/// A reader that goes past this position is taken to want the whole epoch.
constexpr int64_t kGlance = 8192;

template <typename Index>
class Permutations final : public EpochOrder {
 public:
  Permutations(int64_t size, uint64_t seed) : size_(size), words_(seed) {}

  void fill(int64_t start, int64_t count, int64_t* out) override {
    while (count > 0) {
      const int64_t first = start % size_;
      const int64_t taken = std::min(count, size_ - first);
      reach(start / size_, first + taken);
      const Index* table = pages_->as<Index>();
      std::copy_n(table + first, taken, out);
      start += taken;
      count -= taken;
      out += taken;
    }
  }

 private:
  /// Makes positions [0, end) of permutation `round` final.
  void reach(int64_t round, int64_t end) {
    const bool lazy = size_ < kTorchThreshold;
    const bool huge = !lazy || (end > kGlance && size_ > (1 << 20));
    if (!pages_ || round != round_ || (huge && !huge_)) {
      pages_.reset();
      pages_ = std::make_unique<ZeroPages>(static_cast<size_t>(size_) * sizeof(Index), huge);
      words_.seek(static_cast<uint64_t>(round) *
                  static_cast<uint64_t>(lazy ? size_ - 1 : 2 * size_));
      round_ = round;
      huge_ = huge;
      done_ = 0;
    }
    while (done_ < (lazy ? end : size_)) {
      const int64_t count = std::min(kAhead, size_ - done_);
      if (lazy) {
        swap_forward(static_cast<uint32_t>(done_), static_cast<uint32_t>(count));
      } else {
        insert(static_cast<uint64_t>(done_), static_cast<uint64_t>(count));
      }
      done_ += count;
    }
  }

  // Entries that are not final hold value ^ position, so untouched zero pages are the identity.
  void swap_forward(uint32_t first, uint32_t count) {
    auto* table = pages_->as<Index>();
    const auto size = static_cast<uint32_t>(size_);
    std::array<uint32_t, kAhead> partners{};
    for (uint32_t k = 0; k < count; ++k) {
      const uint32_t i = first + k;
      partners[k] = i + 1 == size ? i : i + (words_.next() % (size - i));
      __builtin_prefetch(table + partners[k], 1);
    }
    for (uint32_t k = 0; k < count; ++k) {
      const uint32_t i = first + k;
      const uint32_t j = partners[k];
      const Index chosen = table[j] ^ j;
      table[j] = table[i] ^ i ^ j;
      table[i] = chosen;
    }
  }

  void insert(uint64_t first, uint64_t count) {
    auto* table = pages_->as<Index>();
    std::array<uint64_t, kAhead> partners{};
    for (uint64_t k = 0; k < count; ++k) {
      partners[k] = words_.next_wide() % (first + k + 1);
      __builtin_prefetch(table + partners[k], 1);
    }
    for (uint64_t k = 0; k < count; ++k) {
      table[first + k] = table[partners[k]];
      table[partners[k]] = static_cast<Index>(first + k);
    }
  }

  int64_t size_;
  Words words_;
  std::unique_ptr<ZeroPages> pages_;
  int64_t round_ = 0;
  int64_t done_ = 0;
  bool huge_ = false;
};

class Draws final : public EpochOrder {
 public:
  Draws(int64_t size, uint64_t seed) : size_(static_cast<uint64_t>(size)), words_(seed) {}

  void fill(int64_t start, int64_t count, int64_t* out) override {
    const bool wide = size_ >= (uint64_t{1} << 28);
    words_.seek(static_cast<uint64_t>(start) * (wide ? 2 : 1));
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<int64_t>((wide ? words_.next_wide() : words_.next()) % size_);
    }
  }

 private:
  uint64_t size_;
  Words words_;
};

}  // namespace

std::unique_ptr<EpochOrder> torch_permutations(int64_t size, uint64_t seed) {
  if (torch_index_bytes(size) == 4) {
    return std::make_unique<Permutations<uint32_t>>(size, seed);
  }
  return std::make_unique<Permutations<uint64_t>>(size, seed);
}

std::unique_ptr<EpochOrder> torch_draws(int64_t size, uint64_t seed) {
  return std::make_unique<Draws>(size, seed);
}

}  // namespace samestep
