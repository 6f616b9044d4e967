// Seeds a Mersenne Twister as Python's random.seed() does, which a loader needs for every sample.
#pragma once

#include <cstdint>

namespace samestep {

/// Writes the 624 words that `random.seed(key)` gives. That is Matsumoto and Nishimura's seeding by
/// an array, with the key's 32-bit halves. Python spends a third of its time on the first of three
/// passes, which does not depend on the key, and is a constant here.
void seed_as_python(uint64_t key, uint32_t* words);

}  // namespace samestep
