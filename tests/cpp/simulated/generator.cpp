// A generator that is a seed and an offset, as a GPU's is.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <random>

#include "base/hash.h"
#include "simulated/device.h"

namespace simulated {
namespace {

class Counter final : public c10::GeneratorImpl {
 public:
  explicit Counter(c10::DeviceIndex index)
      : GeneratorImpl({kType, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { words_ = {seed, 0}; }
  uint64_t current_seed() const override { return words_[0]; }
  void set_offset(uint64_t offset) override { words_[1] = offset; }
  uint64_t get_offset() const override { return words_[1]; }
  uint64_t seed() override {
    set_current_seed(std::random_device()());
    return current_seed();
  }
  void set_state(const c10::TensorImpl& state) override {
    TORCH_CHECK(state.is_cpu() && state.numel() == sizeof words_, "simulated: that is no state.");
    std::memcpy(words_.data(), state.data(), sizeof words_);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof words_}, at::kByte);
    std::memcpy(state.data_ptr(), words_.data(), sizeof words_);
    return state.getIntrusivePtr();
  }

 protected:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Counter(device().index());
    copy->words_ = words_;
    return copy;
  }

 private:
  std::array<uint64_t, 2> words_{};
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Counter>(stream_now({kType, index}).device_index());
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto* const all = new std::map<int64_t, at::Generator>();
  const std::scoped_lock lock(machine().mutex);
  const auto [entry, fresh] =
      all->try_emplace(stream_now({kType, index}).device_index(), new_generator(index));
  if (fresh) {
    entry->second.seed();
  }
  return entry->second;
}

at::Generator draw_from(at::Generator generator) {
  TORCH_CHECK(generator.device().type() == kType, "simulated: the generator is not the device's.");
  const std::scoped_lock lock(generator.mutex());
  generator.set_offset(generator.get_offset() + 4);
  return at::detail::createCPUGenerator(
      samestep::word(generator.current_seed(), generator.get_offset()));
}

}  // namespace simulated
