// Provides reproducible randomness for datasets and transforms. Worker threads share torch's global
// generator, so what they draw from it depends on timing. What they draw through these functions
// depends only on the seed, the epoch and the position.
#pragma once

#include <ATen/core/Generator.h>
#include <samestep/base/export.h>

namespace samestep {

/// Returns the generator from which a dataset or a transform should draw. While a prepared loader
/// is fetching a sample or collating a batch on this thread, it is a CPU generator seeded from the
/// key of that sample or batch. At other times it is torch's default CPU generator, so the same
/// dataset also works without samestep.
///
/// Any thread may call this. Call it again for each sample instead of keeping the result, because
/// the call is what seeds the generator.
///
/// ```cpp
/// const auto add_noise = [](torch::data::Example<> example) {
///   const auto noise = torch::randn(example.data.sizes(), samestep::sample_generator());
///   example.data = example.data + noise;
///   return example;
/// };
/// const torch::data::transforms::Lambda<torch::data::Example<>> augment(add_noise);
/// auto loader = samestep::prepare(dataset.map(augment), samestep::Group(), {.batch_size = 4});
/// assert(loader.batch_at(0, 8).data.equal(loader.batch_at(0, 8).data));
/// ```
SAMESTEP_API at::Generator sample_generator();

/// Returns the key of the sample or batch that a prepared loader is working on in this thread, to
/// seed a generator of your own. Any thread may call this. Throws std::logic_error if no prepared
/// loader is fetching on the thread.
///
/// ```cpp
/// const auto flip = [](torch::data::Example<> example) {
///   std::mt19937_64 engine(samestep::sample_seed());
///   example.data = engine() % 2 == 0 ? example.data : example.data.flip(0);
///   return example;
/// };
/// const torch::data::transforms::Lambda<torch::data::Example<>> augment(flip);
/// auto loader = samestep::prepare(dataset.map(augment), samestep::Group(), {.batch_size = 4});
/// assert(loader.batch_at(0, 8).data.equal(loader.batch_at(0, 8).data));
/// ```
SAMESTEP_API uint64_t sample_seed();

/// Seeds torch's generators on all devices. Call it before you build the model. Unlike
/// `torch::manual_seed`, it also lets the next shuffled loader without a seed take this one as it
/// is, whereas a further loader of the same size would shuffle differently.
///
/// ```cpp
/// const auto first_indices = [&] {
///   samestep::set_seed(0);
///   return samestep::prepare(dataset, samestep::Group(), {.shuffle = true}).indices_at(0, 0, 8);
/// };
/// assert(first_indices() == first_indices());
/// ```
SAMESTEP_API void set_seed(uint64_t seed);

}  // namespace samestep
