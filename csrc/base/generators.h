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

/// The default generator of a device, which may be the CPU.
at::Generator default_generator(at::Device device);

/// A digest of where the generator stands in its sequence. It draws nothing.
uint64_t generator_digest(at::Generator generator);

/// Keys the CPU's default generator and those of `devices`, none of which is the CPU. The first
/// device gets the CPU's key. Each further one gets a key that follows from its place in the list,
/// so that two stages of a model do not drop out the same units. If the accelerator is in use, all
/// its other devices get one more key, since it may differ between ranks which of them is drawn on.
void key_devices(const std::vector<at::Device>& devices, uint64_t key);

/// The devices to key when it is not known which ones the model is on. For GPU 2 of four, they are
/// the GPUs 2, 3, 0 and 1. The CPU stands for the current GPU, or for none if none is in use.
std::vector<at::Device> devices_from(at::Device device);

/// Whether any GPU's default generator has been drawn from since it was seeded.
bool gpus_have_drawn();

/// The states of torch's default generators, on the CPU and on all GPUs if any is in use.
class SavedGenerators {
 public:
  SavedGenerators();

  /// Exchanges the saved states with the present ones.
  void swap();

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

/// Does key_devices() for as long as it lives. Afterwards the generators are as they were, so the
/// program's own draws do not depend on how many micro-batches this rank ran. swap() shows those
/// states in between, and a second call returns to the keyed ones.
class KeyedGenerators : public SavedGenerators, NotCopyable {
 public:
  KeyedGenerators(const std::vector<at::Device>& devices, uint64_t key) {
    key_devices(devices, key);
  }
  ~KeyedGenerators() { swap(); }
};

}  // namespace samestep
