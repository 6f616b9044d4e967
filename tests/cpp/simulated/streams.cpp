// Streams and events. A kernel is computed at once, but each stream has a clock that tells which
// other work it has waited for. That finds every missing wait, whereas real timing would hide most.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "simulated/device.h"

namespace simulated {
namespace {

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, 64> current_streams{};

bool covers(const Clock& clock, Queue queue, int64_t tick) {
  return clock.contains(queue) && clock.at(queue) >= tick;
}

/// Delivers the late copies for which `arrived` is true.
void deliver(const std::function<bool(const LateCopy&)>& arrived) {
  std::erase_if(machine().late, [&](const LateCopy& copy) {
    return arrived(copy) && copy.to.copy_(copy.values).defined();
  });
}

void touch(Queue queue, const std::string& name, const at::Tensor& tensor, bool writes) {
  const Clock& clock = machine().streams[queue];
  if (tensor.is_cpu()) {
    deliver([&](const LateCopy& copy) {
      return copy.to.is_alias_of(tensor) && covers(clock, copy.queue, copy.tick);
    });
    return;
  }
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const Access own{.queue = queue,
                   .tick = clock.at(queue),
                   .begin = static_cast<size_t>(tensor.storage_offset()) * tensor.itemsize(),
                   .end = static_cast<size_t>(last + 1) * tensor.itemsize(),
                   .writes = writes};
  Block& block = block_of(tensor);
  for (const auto& [other, tick] : std::exchange(block.reused_from, {})) {
    TORCH_CHECK(covers(clock, other, tick), "simulated: ", name, " on stream ", queue,
                " may get memory that was freed while stream ", other, " still needs it.");
  }
  std::erase_if(block.accesses, [&](const Access& old) {
    const bool conflicts = (writes || old.writes) && old.begin < own.end && own.begin < old.end;
    TORCH_CHECK(!conflicts || covers(clock, old.queue, old.tick), "simulated: ", name,
                " on stream ", queue, " has not waited for stream ", old.queue, ", which ",
                old.writes ? "writes" : "reads", " its memory.");
    const bool inside = own.begin <= old.begin && old.end <= own.end;
    return covers(machine().host, old.queue, old.tick) ||
           (inside && (writes || (!old.writes && old.queue == queue)));
  });
  block.accesses.push_back(own);
}

class Streams final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() >= 0 && device.index() < deviceCount(), "simulated: no ", device);
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    machine().driver_started = true;
    const char* count = std::getenv("SIMULATED_DEVICES");
    return static_cast<c10::DeviceIndex>(count == nullptr ? 4 : std::strtol(count, nullptr, 10));
  }

  c10::Stream getStream(c10::Device device) const override { return stream_now(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream_now(device).device(), 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    static std::atomic<c10::StreamId> taken = 0;
    return c10::Stream(c10::Stream::UNSAFE, stream_now(device).device(), 1 + (taken++ % 32));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, false);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = stream_now(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return before;
  }

  // An event is a copy of its stream's clock.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const std::scoped_lock lock(machine().mutex);
    destroyEvent(std::exchange(*event, new Clock(machine().streams[queue_of(stream)])), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const std::scoped_lock lock(machine().mutex);
    advance_to(machine().streams[queue_of(stream)], event != nullptr ? clock_of(event) : Clock());
  }
  bool queryEvent(void* event) const override {
    const std::scoped_lock lock(machine().mutex);
    return event == nullptr || std::ranges::all_of(clock_of(event), [](const auto& entry) {
             return covers(machine().host, entry.first, entry.second);
           });
  }
  void synchronizeEvent(void* event) const override {
    wait_for(event != nullptr ? clock_of(event) : Clock(), "an event");
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const std::scoped_lock lock(machine().mutex);
    wait_for(machine().streams[queue_of(stream)], "a stream");
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    const std::scoped_lock lock(machine().mutex);
    Clock all;
    for (const auto& [queue, clock] : machine().streams) {
      advance_to(all, queue / kStreamsOfADevice == device ? clock : Clock());
    }
    wait_for(all, "a device");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    const std::scoped_lock lock(machine().mutex);
    static_cast<Block*>(data.get_context())->announced.insert(queue_of(stream));
  }

 private:
  static const Clock& clock_of(void* event) { return *static_cast<Clock*>(event); }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const c10::impl::DeviceGuardImplRegistrar kStreams(kType, new Streams());

}  // namespace

Machine& machine() {
  static auto* const one = new Machine();
  return *one;
}

Queue queue_of(const c10::Stream& stream) {
  return (stream.device_index() * kStreamsOfADevice) + stream.id();
}

c10::Stream stream_now(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, index), current_streams.at(index));
}

void advance_to(Clock& behind, const Clock& ahead) {
  for (const auto& [queue, tick] : ahead) {
    behind[queue] = std::max(behind[queue], tick);
  }
}

void wait_for(const Clock& clock, const std::string& cause) {
  const std::scoped_lock lock(machine().mutex);
  ++machine().waits[cause];
  advance_to(machine().host, clock);
  deliver([](const LateCopy& copy) { return covers(machine().host, copy.queue, copy.tick); });
}

void launch(Queue queue, const std::string& name, const std::vector<at::Tensor>& reads,
            const std::vector<at::Tensor>& writes) {
  const std::scoped_lock lock(machine().mutex);
  Clock& clock = machine().streams[queue];
  advance_to(clock, machine().host);
  ++clock[queue];
  for (const auto* tensors : {&reads, &writes}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.numel() > 0) {
        touch(queue, name, tensor, tensors == &writes);
      }
    }
  }
}

}  // namespace simulated
