// The Fisher-Yates shuffle on MT19937, draw for draw as in torch. Unlike torch, this makes only as
// much of a permutation as has been asked for. That works below kTorchThreshold, where a position
// is final once its own swap is done.
#include "order/torch_order.h"

#include <array>
#include <random>

#include "base/memory.h"
#include "order/from_functions.h"

namespace samestep {
namespace {

// std::mt19937, but on 32-bit words, which refill twice as fast.
using Twister = std::mersenne_twister_engine<uint32_t, 32, 624, 397, 31, 0x9908B0DF, 11, 0xFFFFFFFF,
                                             7, 0x9D2C5680, 15, 0xEFC60000, 18, 1812433253>;

/// The sequence of 32-bit words that the generator gives for a seed.
class Words {
 public:
  explicit Words(uint64_t seed) : seed_(static_cast<uint32_t>(seed)), twister_(seed_) {}

  /// Makes word `index` the next one. The twister cannot step back, so going back starts it again.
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

  /// Two words as one 64-bit draw, the high half first as in torch.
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
/// A reader that goes past this position is taken to want the whole epoch, for which huge pages pay
/// off. A reader of the first few batches is faster without them.
constexpr int64_t kGlance = 8192;

/// One permutation after another. Only the one being read is in memory, as a table of `Index`.
template <typename Index>
class Permutations {
 public:
  Permutations(int64_t size, uint64_t seed) : size_(size), words_(seed) {}

  /// For in_periods().
  void operator()(int64_t round, int64_t first, int64_t count, int64_t* out) {
    reach(round, first + count);
    std::copy_n(pages_->as<Index>() + first, count, out);
  }

 private:
  /// Makes positions [0, end) of permutation `round` final.
  void reach(int64_t round, int64_t end) {
    const bool lazy = size_ < kTorchThreshold;
    const bool huge = !lazy || (end > kGlance && size_ > (1 << 20));
    // Start with a new table for another permutation, or to change to huge pages. The old table is
    // freed first, so that two are never in memory at once.
    if (!pages_ || round != round_ || (huge && !huge_)) {
      pages_.reset();
      pages_ = std::make_unique<ZeroPages>(static_cast<size_t>(size_) * sizeof(Index), huge);
      // Skip the words that the earlier permutations drew.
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

  /// Does the swaps of `count` positions from `first`, each with itself or a later position. An
  /// entry that is not final yet holds value ^ position. So a table of zeros is the identity, and
  /// it need not be filled before the first swap.
  void swap_forward(uint32_t first, uint32_t count) {
    auto* table = pages_->as<Index>();
    const auto size = static_cast<uint32_t>(size_);
    // Each swap draws the partner of a later one, so that memory is never left idle.
    const auto draw = [&](uint32_t i) {
      if (i < size) {
        partners_[i % kAhead] = i + 1 == size ? i : i + (words_.next() % (size - i));
        __builtin_prefetch(table + partners_[i % kAhead], 1);
      }
    };
    for (uint32_t i = 0; first == 0 && i < kAhead; ++i) {
      draw(i);
    }
    for (uint32_t i = first; i < first + count; ++i) {
      const uint32_t j = partners_[i % kAhead];
      draw(i + kAhead);
      const Index chosen = table[j] ^ j;
      table[j] = table[i] ^ i ^ j;
      table[i] = chosen;
    }
  }

  /// Does `count` steps of the inside-out shuffle, from `first`. Each step may change any earlier
  /// position, so none is final until all steps are done.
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
  /// Which permutation the table holds, and how many steps of its shuffle are done.
  int64_t round_ = 0;
  int64_t done_ = 0;
  bool huge_ = false;
  /// The partners of the next swaps, by their position modulo kAhead.
  std::array<uint32_t, kAhead> partners_{};
};

}  // namespace

std::unique_ptr<EpochOrder> torch_permutations(int64_t size, uint64_t seed) {
  if (torch_index_bytes(size) == 4) {
    return in_periods(size, Permutations<uint32_t>(size, seed));
  }
  return in_periods(size, Permutations<uint64_t>(size, seed));
}

std::unique_ptr<EpochOrder> torch_draws(int64_t size, uint64_t seed) {
  // torch.randint takes 64 bits for each draw from this range on. So a position tells which words
  // are its own.
  const bool wide = size >= (int64_t{1} << 28);
  return pointwise([=, words = Words(seed)](int64_t position) mutable {
    words.seek(static_cast<uint64_t>(position) * (wide ? 2 : 1));
    return (wide ? words.next_wide() : words.next()) % static_cast<uint64_t>(size);
  });
}

}  // namespace samestep
