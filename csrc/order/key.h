// Keys: randomness as a pure function of seed, epoch, position and purpose. Not for cryptography.
#pragma once

#include <utility>

#include "base/hash.h"

namespace samestep {

__extension__ using Uint128 = unsigned __int128;

/// What a key is used for, so that two uses at one position get unrelated keys. The numbers are
/// part of format version 1, and docs/formats.md tells what each is for.
enum class Purpose : uint8_t {
  Sample = 1,
  Batch = 2,
  Step = 3,
  Epoch = 4,
  Shuffle = 5,
  Draw = 6,
  Source = 7,
  Bucket = 8,
  /// Keys a generator that a Python dataset holds, from the key of the sample or batch.
  Private = 9,
  /// Keys a further draw of a micro-batch, from the key of its first.
  Redraw = 10,
  /// Keys the initialization of one of a Python model's modules.
  Initial = 11,
  /// Keys the choice of the samples that stand in for those whose fetch has failed.
  Spare = 12,
  /// Keys the reading of one chunk of a C++ ChunkDataset, from the key that opened the epoch.
  Chunk = 13,
  /// Keys a rank's global generators after a resume on another number of ranks.
  Resize = 14,
  /// Gives the seed of a further loader without one, from the seed of the first.
  Further = 15,
};

/// Derives a key. `slot` tells apart several keys of one purpose at one position.
constexpr uint64_t make_key(Purpose purpose, uint64_t seed, int64_t epoch, int64_t position,
                            int64_t slot = 0) {
  uint64_t key = absorb(absorb(0, static_cast<uint64_t>(purpose)), seed);
  for (const int64_t value : {epoch, position, slot}) {
    key = absorb(key, static_cast<uint64_t>(value));
  }
  return key;
}

/// All that the keys of a batch follow from. A sample normally has a position of its own, which
/// makes its key independent of the batch size.
struct BatchKeys {
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// The position at which the batch starts.
  int64_t position = 0;
  /// Whether the batch comes from an order of batches, so that all its samples share one position.
  bool batched = false;
  /// Across epochs, the size of an epoch; else 0. A sample past the end then has the key of its own
  /// epoch and position, whichever step it falls into.
  int64_t wrap = 0;

  /// The epoch and the position of sample `i`.
  constexpr std::pair<int64_t, int64_t> place(int64_t i) const {
    const int64_t own = batched ? position : position + i;
    return wrap == 0 ? std::pair(epoch, own) : std::pair(epoch + (own / wrap), own % wrap);
  }
  constexpr uint64_t of_sample(int64_t i) const {
    return make_key(Purpose::Sample, seed, place(i).first, place(i).second, batched ? i : 0);
  }
  constexpr uint64_t of_batch() const {
    return make_key(Purpose::Batch, seed, place(0).first, place(0).second);
  }
};

/// An exactly uniform value below `range`, by Lemire's multiply-and-reject method (2019).
constexpr uint64_t uniform_below(uint64_t key, uint64_t range) {
  for (uint64_t attempt = 0;; ++attempt) {
    const Uint128 product = Uint128{word(key, attempt)} * range;
    const auto low = static_cast<uint64_t>(product);
    // Reject a low half below 2^64 mod range, which would make some values likelier than others.
    // That remainder is below `range`, so the first test nearly always spares the division.
    if (low >= range || low >= (0 - range) % range) {
      return static_cast<uint64_t>(product >> 64);
    }
  }
}

}  // namespace samestep
