// Seeds a Mersenne Twister as Python's random.seed() does, which a loader needs for every sample.
#pragma once

#include <array>
#include <cstdint>

namespace samestep {

inline constexpr uint32_t kTwisterWords = 624;

constexpr uint32_t spread(uint32_t word, uint32_t factor) {
  return (word ^ (word >> 30)) * factor;
}

inline constexpr auto kFirstPass = [] {
  std::array<uint32_t, kTwisterWords> words{19650218};
  for (uint32_t i = 1; i < kTwisterWords; ++i) {
    words[i] = spread(words[i - 1], 1812433253) + i;
  }
  return words;
}();

/// Writes the 624 words that `random.seed(key)` gives. That is Matsumoto and Nishimura's seeding by
/// an array, with the key's 32-bit halves. Python spends a third of its time on the first of three
/// passes, which does not depend on the key, and is a constant here.
inline void seed_as_python(uint64_t key, uint32_t* words) {
  // The halves take turns, and each has its number added. A high half of zero is left out.
  const auto low = static_cast<uint32_t>(key);
  const auto high = static_cast<uint32_t>(key >> 32);
  const std::array<uint32_t, 2> terms{low, high == 0 ? low : high + 1};
  // Each pass goes round from where the last one ended, and leaves out word 0.
  uint32_t last = kFirstPass[0];
  for (uint32_t i = 1; i < kTwisterWords; ++i) {
    words[i] = last = (kFirstPass[i] ^ spread(last, 1664525)) + terms[(i - 1) % 2];
  }
  words[1] = last = (words[1] ^ spread(last, 1664525)) + terms[1];
  for (uint32_t i = 2; i < kTwisterWords; ++i) {
    words[i] = last = (words[i] ^ spread(last, 1566083941)) - i;
  }
  words[1] = (words[1] ^ spread(last, 1566083941)) - 1;
  words[0] = uint32_t{1} << 31;
}

}  // namespace samestep
