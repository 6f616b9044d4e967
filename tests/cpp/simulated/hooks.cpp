// Makes the device torch's accelerator, and gives tests their controls as torch.ops.simulated.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "simulated/device.h"

namespace simulated {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  void init() const override { machine().started = machine().driver_started = true; }
  c10::DeviceIndex deviceCount() const override {
    return c10::impl::getDeviceGuardImpl(kType)->deviceCount();
  }
  c10::DeviceIndex getCurrentDevice() const override { return stream_now(kType).device_index(); }
  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    const std::scoped_lock lock(machine().mutex);
    return device < deviceCount() && machine().streams.contains(device * kStreamsOfADevice);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const c10::Storage old = static_cast<Block*>(storage.data_ptr().get_context())->host;
    const c10::Storage host({}, static_cast<int64_t>(bytes), c10::GetCPUAllocator(),
                            /*resizable=*/true);
    std::copy_n(static_cast<const char*>(old.data()), std::min(bytes, old.nbytes()),
                static_cast<char*>(host.mutable_data()));
    replace_memory(storage, host);
  }
};

/// Returns the counts, and starts them anew.
c10::Dict<std::string, int64_t> take(std::map<std::string, int64_t>& counts) {
  const std::scoped_lock lock(machine().mutex);
  c10::Dict<std::string, int64_t> taken;
  for (const auto& [name, count] : std::exchange(counts, {})) {
    taken.insert(name, count);
  }
  return taken;
}

}  // namespace

TORCH_LIBRARY(simulated, library) {
  c10::register_privateuse1_backend("sim");
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  library.def("take_launches", [] { return take(machine().launches); });
  library.def("take_waits", [] { return take(machine().waits); });
  library.def("driver_started", [] { return machine().driver_started; });
  library.def("start", [] { Hooks().init(); });
  library.def("drop_float64", [] { machine().has_float64 = false; });
  library.def("cap_memory", [](int64_t device, int64_t bytes) {
    machine().memory[device].cap = static_cast<size_t>(bytes);
  });
  library.def("generator", [](int64_t device) {
    return default_generator(static_cast<c10::DeviceIndex>(device));
  });
}

}  // namespace simulated
