// Seeds torch's random generators from keys, and digests them for traces.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "base/lifetime.h"

namespace samestep {

/// Makes the generator's draws a function of `key`. All of a CPU generator's words are filled from
/// the key, because seeding it would keep only 32 of the key's bits. Any other generator is seeded.
/// With `keep_seed`, a CPU generator goes on reporting the seed that it had.
void key_generator(at::Generator generator, uint64_t key, bool keep_seed = false);

/// The CPU's default generator and then, unless `device` is the CPU, that of `device`.
std::vector<at::Generator> default_generators(at::Device device);

/// A digest of where the generator stands in its sequence. It draws nothing.
uint64_t generator_digest(at::Generator generator);

/// The seed of the CPU's default generator, and a digest of `others` and of where
/// default_generators(device) stand.
std::pair<uint64_t, uint64_t> seed_and_digest(at::Device device, uint64_t others);

/// Keys default_generators(device) while it lives. Afterwards they are as they were before, so the
/// program's own draws do not depend on how many micro-batches this rank ran.
class KeyedGenerators : NotCopyable {
 public:
  KeyedGenerators(at::Device device, uint64_t key);
  ~KeyedGenerators();

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

}  // namespace samestep
