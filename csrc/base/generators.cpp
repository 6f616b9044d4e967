#include "base/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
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
  for (const at::Device other : devices_from(at::kCPU)) {
    if (std::ranges::count(devices, other) == 0) {
      key_generator(default_generator(other), absorb(key, devices.size()));
    }
  }
}

std::vector<at::Device> devices_from(at::Device device) {
  std::vector<at::Device> devices;
  const int64_t count = device.type() == gpu_type() || gpus_in_use() ? gpu_count() : 0;
  for (int64_t i = 0; i < count; ++i) {
    const bool given = device.type() == gpu_type() && device.has_index();
    const at::DeviceIndex first = given ? device.index() : at::accelerator::getDeviceIndex();
    devices.emplace_back(gpu_type(), static_cast<at::DeviceIndex>((first + i) % count));
  }
  return devices;
}

bool gpus_have_drawn() {
  return std::ranges::any_of(devices_from(at::kCPU), [](at::Device gpu) {
    at::Generator fresh = default_generator(gpu).clone();
    key_generator(fresh, fresh.current_seed());
    return generator_digest(fresh) != generator_digest(default_generator(gpu));
  });
}

SavedGenerators::SavedGenerators() {
  const at::RecordFunctionGuard unobserved(false);
  std::vector<at::Device> devices = devices_from(at::kCPU);
  devices.emplace_back(at::kCPU);
  for (const at::Device device : devices) {
    at::Generator generator = default_generator(device);
    const std::scoped_lock lock(generator.mutex());
    saved_.emplace_back(generator, generator.get_state());
  }
}

void SavedGenerators::swap() {
  const at::RecordFunctionGuard unobserved(false);
  for (auto& [generator, state] : saved_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(std::exchange(state, generator.get_state()));
  }
}

}  // namespace samestep
