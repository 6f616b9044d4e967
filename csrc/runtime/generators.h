// Puts torch's generators under a key.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace samestep {

/// Fills a CPU generator's whole state from the key; seeding would keep only 32 of its bits.
void key_generator(at::Generator generator, uint64_t key);

/// The default generators of the CPU and, if it is another one, of `device`.
std::vector<at::Generator> default_generators(at::Device device);

uint64_t generator_digest(at::Generator generator);

/// Keys the default generators, and restores them when it ends.
class KeyedGenerators {
 public:
  KeyedGenerators(at::Device device, uint64_t key);
  ~KeyedGenerators();
  KeyedGenerators(const KeyedGenerators&) = delete;
  KeyedGenerators& operator=(const KeyedGenerators&) = delete;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

}  // namespace samestep
