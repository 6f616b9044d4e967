#include "base/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <pthread.h>

#include "base/gpus.h"
#include "base/hash.h"
#include "base/tensor_digest.h"

namespace samestep {
namespace {

std::mutex& cpu_generators_mutex() {
  return at::Generator(at::detail::getDefaultCPUGenerator()).mutex();
}

// A thread that fetches ahead forks its worker while another thread trains. If that one were
// drawing just then, the worker would inherit a locked generator, and wait for ever.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the lambdas are not called here.
[[maybe_unused]] const int kForksUnlocked =
    pthread_atfork([] { cpu_generators_mutex().lock(); }, [] { cpu_generators_mutex().unlock(); },
                   [] { cpu_generators_mutex().unlock(); });

}  // namespace

void key_generator(at::Generator generator, uint64_t key, bool keep_seed) {
  const std::scoped_lock lock(generator.mutex());
  if (!generator.device().is_cpu()) {
    generator.set_current_seed(key);
    return;
  }
  at::mt19937_data_pod data{.seed_ = keep_seed ? generator.current_seed() : key,
                            .left_ = 1,
                            .seeded_ = true,
                            .next_ = 0,
                            .state_ = {}};
  fill_words(key, 0, data.state_.size() / 2, data.state_.data());
  // The engine is reused, because constructing one seeds all its words, which are replaced anyway.
  static thread_local at::mt19937 engine;
  engine.set_data(data);
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  cpu->set_engine(engine);
  // torch makes normal samples in pairs and keeps the second. One kept from before the key must not
  // come out after it.
  cpu->set_next_float_normal_sample(std::nullopt);
  cpu->set_next_double_normal_sample(std::nullopt);
}

at::Generator default_generator(at::Device device) {
  return at::globalContext().defaultGenerator(device);
}

uint64_t generator_digest(at::Generator generator) {
  const at::RecordFunctionGuard unobserved(false);
  const std::scoped_lock lock(generator.mutex());
  if (!generator.device().is_cpu()) {
    return digest(generator.get_state());
  }
  const at::mt19937_data_pod data = generator.get<at::CPUGeneratorImpl>()->engine().data();
  return absorb(hash_bytes(data.state_.data(), sizeof data.state_), data.next_);
}

void key_devices(const std::vector<at::Device>& devices, uint64_t key) {
  key_generator(at::detail::getDefaultCPUGenerator(), key);
  for (size_t i = 0; i < devices.size(); ++i) {
    key_generator(default_generator(devices[i]), i == 0 ? key : absorb(key, i));
  }
}

std::vector<at::Device> devices_from(at::Device device) {
  if (!device.is_cuda() || !device.has_index()) {
    return device.is_cpu() ? std::vector<at::Device>() : std::vector{device};
  }
  std::vector<at::Device> devices;
  const at::DeviceIndex count = gpu_count();
  devices.reserve(static_cast<uint8_t>(count));
  for (at::DeviceIndex i = 0; i < count; ++i) {
    devices.emplace_back(at::kCUDA, static_cast<at::DeviceIndex>((device.index() + i) % count));
  }
  return devices;
}

KeyedGenerators::KeyedGenerators(const std::vector<at::Device>& devices, uint64_t key) {
  const at::RecordFunctionGuard unobserved(false);
  const auto save = [&](at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    saved_.emplace_back(generator, generator.get_state());
  };
  save(at::detail::getDefaultCPUGenerator());
  for (const at::Device device : devices) {
    save(default_generator(device));
  }
  key_devices(devices, key);
}

void KeyedGenerators::swap() {
  const at::RecordFunctionGuard unobserved(false);
  for (auto& [generator, state] : saved_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(std::exchange(state, generator.get_state()));
  }
}

}  // namespace samestep
