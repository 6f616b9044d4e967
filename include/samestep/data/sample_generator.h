// Randomness for datasets and transforms. Worker threads share torch's global generator, so what
// they draw from it depends on timing; what they draw from this one does not.
#pragma once

#include <ATen/core/Generator.h>
#include <samestep/export.h>

namespace samestep {

/// While a prepared loader fetches a sample or collates a batch on this thread, a CPU generator
/// seeded from its key. At other times, torch's default CPU generator.
SAMESTEP_API at::Generator sample_generator();

/// That key, for generators of the caller's own. Throws at other times.
SAMESTEP_API uint64_t sample_seed();

}  // namespace samestep
