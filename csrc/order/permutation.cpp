// A generalized Feistel network over Z_a x Z_b with cycle walking (Black and Rogaway, "Ciphers with
// Arbitrary Finite Domains", 2002). Here a is a power of two near sqrt(size), so splitting a
// position needs no division, and each half fits in 32 bits, which suits vector instructions. The
// rounds add modulo a or b, because with XOR only even permutations would come out.
#include "order/permutation.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"

namespace samestep {
namespace {

/// How many positions fill() sends through the network at once.
constexpr int kBlock = 64;

/// The round function. Its high bits are the best mixed, so callers use those.
constexpr uint32_t scramble(uint32_t half, uint32_t key) {
  const uint32_t x = (half ^ key) * 0x9E3779B1U;
  return (x ^ (x >> 15)) * 0x85EBCA77U;
}

/// One pair of rounds on a value's halves. The low one has `bits` bits, and the high one is below
/// `range`. Each has the key of the round that changes it.
inline void two_rounds(uint32_t& low, uint32_t& high, uint32_t low_key, uint32_t high_key,
                       uint32_t bits, uint32_t range) {
  low = (low + (scramble(high, low_key) >> (32 - bits))) & ((1U << bits) - 1);
  const uint32_t sum =
      high + static_cast<uint32_t>((uint64_t{scramble(low, high_key)} * range) >> 32);
  // This is sum mod range without a branch: if sum < range, the difference wraps around and is
  // the larger of the two.
  high = std::min(sum, sum - range);
}

}  // namespace

int Permutation::rounds_for(int64_t size) {
  if (size <= (1 << 8)) {
    return 48;
  }
  return size <= (1 << 16) ? 24 : 12;
}

Permutation::Permutation(int64_t size, uint64_t key, int rounds)
    : size_(static_cast<uint64_t>(size)),
      key_(key),
      rounds_(rounds),
      low_bits_(std::max(2, static_cast<int>(std::bit_width(size_ - 1) + 1) / 2)),
      high_range_(std::max(4U, static_cast<uint32_t>(((size_ - 1) >> low_bits_) + 1))) {}

template <int Lanes>
void Permutation::encrypt(uint32_t* low, uint32_t* high) const {
  const auto bits = static_cast<uint32_t>(low_bits_);
  const uint32_t range = high_range_;
  for (int pair = 0; pair < rounds_ / 2; ++pair) {
    const uint64_t keys = word(key_, static_cast<uint64_t>(pair));
    for (int i = 0; i < Lanes; ++i) {
      two_rounds(low[i], high[i], static_cast<uint32_t>(keys), static_cast<uint32_t>(keys >> 32),
                 bits, range);
    }
  }
}

uint64_t Permutation::encrypt(uint64_t value) const {
  auto low = static_cast<uint32_t>(value & ((uint64_t{1} << low_bits_) - 1));
  auto high = static_cast<uint32_t>(value >> low_bits_);
  encrypt<1>(&low, &high);
  return (uint64_t{high} << low_bits_) | low;
}

int64_t Permutation::operator()(int64_t position) const {
  uint64_t value = encrypt(static_cast<uint64_t>(position));
  // Cycle walking: the network permutes a x b values, which may be more than the size. Applying it
  // again until the value is below the size gives a bijection on [0, size).
  while (value >= size_) {
    value = encrypt(value);
  }
  return static_cast<int64_t>(value);
}

void Permutation::fill(int64_t start, int64_t count, int64_t* out, Simd simd) const {
  with_simd(simd, [&] {
    const int bits = low_bits_;
    const auto size = static_cast<int64_t>(size_);
    // A block is always computed whole, so the last few positions are left to the plain loop below.
    for (; count >= kBlock / 8; count -= kBlock, start += kBlock, out += kBlock) {
      std::array<uint32_t, kBlock> low{};
      std::array<uint32_t, kBlock> high{};
      for (int i = 0; i < kBlock; ++i) {
        low[i] = static_cast<uint32_t>((start + i) & ((int64_t{1} << bits) - 1));
        high[i] = static_cast<uint32_t>((start + i) >> bits);
      }
      encrypt<kBlock>(low.data(), high.data());
      const int64_t taken = std::min<int64_t>(count, kBlock);
      int64_t largest = 0;
      for (int64_t i = 0; i < taken; ++i) {
        out[i] = (int64_t{high[i]} << bits) | low[i];
        largest = std::max(largest, out[i]);
      }
      // Values that are too large finish their cycle walk one at a time.
      for (int64_t i = 0; largest >= size && i < taken; ++i) {
        if (out[i] >= size) {
          out[i] = (*this)(out[i]);
        }
      }
      if (taken == count) {
        return;
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      out[i] = (*this)(start + i);
    }
  });
}

void Permutation::Batch::add(Query query, int64_t offset, std::span<const uint32_t> places,
                             int64_t* out) {
  const Permutation own(query.size, query.key);
  while (!places.empty()) {
    // All lanes make the same number of rounds, so a change of that number ends a batch.
    if (!runs_.empty() &&
        (runs_.back().end == kLanes || rounds_for(runs_[0].size) != own.rounds_)) {
      finish();
    }
    size_t lane = runs_.empty() ? 0 : runs_.back().end;
    const size_t taken = std::min(places.size(), kLanes - lane);
    for (const uint32_t place : places.first(taken)) {
      low_[lane] = static_cast<uint32_t>(query.position & ((int64_t{1} << own.low_bits_) - 1));
      high_[lane] = static_cast<uint32_t>(query.position++ >> own.low_bits_);
      bits_[lane] = static_cast<uint32_t>(own.low_bits_);
      ranges_[lane] = own.high_range_;
      // The places are scattered, so each is fetched while its value is computed.
      __builtin_prefetch(targets_[lane++] = out + place, /*for writing*/ 1);
    }
    runs_.push_back({.end = lane, .size = query.size, .key = query.key, .offset = offset});
    places = places.subspan(taken);
  }
}

void Permutation::Batch::finish(Simd simd) {
  if (runs_.empty()) {
    return;
  }
  with_simd(simd, [&] {
    // A run's key is written in whole vectors, and the next run's overwrites the excess.
    constexpr size_t kWide = 16;
    std::array<uint32_t, kLanes + kWide> low_keys{};
    std::array<uint32_t, kLanes + kWide> high_keys{};
    const size_t count = runs_.back().end;
    for (int pair = 0; pair < rounds_for(runs_[0].size) / 2; ++pair) {
      for (size_t lane = 0; const Run& run : runs_) {
        const uint64_t keys = word(run.key, static_cast<uint64_t>(pair));
        for (; lane < run.end; lane += kWide) {
          std::fill_n(&low_keys[lane], kWide, static_cast<uint32_t>(keys));
          std::fill_n(&high_keys[lane], kWide, static_cast<uint32_t>(keys >> 32));
        }
        lane = run.end;
      }
      for (size_t i = 0; i < count; ++i) {
        two_rounds(low_[i], high_[i], low_keys[i], high_keys[i], bits_[i], ranges_[i]);
      }
    }
  });
  for (size_t lane = 0; const Run& run : runs_) {
    for (; lane < run.end; ++lane) {
      const int64_t value = (int64_t{high_[lane]} << bits_[lane]) | low_[lane];
      // A value that is too large finishes its cycle walk alone.
      *targets_[lane] =
          run.offset + (value < run.size ? value : Permutation(run.size, run.key)(value));
    }
  }
  runs_.clear();
}

}  // namespace samestep
