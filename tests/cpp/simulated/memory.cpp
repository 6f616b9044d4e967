// The devices' memory, and pinned memory on the host.
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "simulated/device.h"

namespace simulated {
namespace {

void free_block(void* context) {
  const std::scoped_lock lock(machine().mutex);
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  machine().memory[block->home / kStreamsOfADevice].used -= block->bytes;
  for (const Access& access : block->accesses) {
    if (!block->announced.contains(access.queue)) {
      advance_to(machine().freed[block->home], {{access.queue, access.tick}});
    }
  }
}

/// Books the memory of a CPU storage as that of `device`.
c10::DataPtr take_over(const c10::Storage& host, c10::Device device) {
  const std::scoped_lock lock(machine().mutex);
  const c10::Stream stream = stream_now(device);
  Memory& memory = machine().memory[stream.device_index()];
  TORCH_CHECK_WITH(OutOfMemoryError, memory.used + host.nbytes() <= memory.cap,
                   "simulated: out of memory for ", host.nbytes(), " bytes.");
  memory.used += host.nbytes();
  memory.peak = std::max(memory.peak, memory.used);
  machine().started = machine().driver_started = true;
  auto* block = new Block{.host = host,
                          .bytes = host.nbytes(),
                          .home = queue_of(stream),
                          .reused_from = machine().freed[queue_of(stream)]};
  const auto address = reinterpret_cast<uintptr_t>(host.data()) | (uintptr_t{1} << 62);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* data = block->bytes == 0 ? nullptr : reinterpret_cast<void*>(address);
  return {data, block, free_block, stream.device()};
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Storage host({}, static_cast<int64_t>(bytes), c10::GetCPUAllocator(),
                            /*resizable=*/true);
    // These bytes are NaN in any floating-point type.
    std::fill_n(static_cast<uint8_t*>(host.mutable_data()), bytes, 0xFF);
    return take_over(host, kType);
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "simulated: storages are not copied lazily.");
  }
  bool initialized() override { return machine().started; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    c10::impl::getDeviceGuardImpl(kType)->recordDataPtrOnStream(data, stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(machine().mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = static_cast<int64_t>(machine().memory[device].used);
    stats.allocated_bytes[0].peak = static_cast<int64_t>(machine().memory[device].peak);
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(machine().mutex);
    machine().memory[device].peak = machine().memory[device].used;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const std::scoped_lock lock(machine().mutex);
    const Memory& memory = machine().memory[device];
    return {memory.cap - memory.used, memory.cap};
  }
};

class PinnedMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(machine().mutex);
    void* data = c10::GetCPUAllocator()->raw_allocate(std::max<size_t>(bytes, 1));
    all().insert(data);
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static std::set<const void*>& all() {
    static auto* const addresses = new std::set<const void*>();
    return *addresses;
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(machine().mutex);
    all().erase(data);
    c10::GetCPUAllocator()->raw_deallocate(data);
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const c10::AllocatorRegisterer<kType> kMemory(new DeviceMemory());

/// A tensor like `model` on other memory.
at::Tensor same_view(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                    model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

}  // namespace

Block& block_of(const at::Tensor& tensor) {
  return *static_cast<Block*>(tensor.storage().data_ptr().get_context());
}

at::Tensor on_host(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone()
             ? same_view(tensor, block_of(tensor).host, c10::DispatchKey::CPU)
             : tensor;
}

at::Tensor on_device(const at::Tensor& host, c10::Device device) {
  c10::Storage storage({}, host.storage().nbytes(), take_over(host.storage(), device),
                       c10::GetAllocator(kType), /*resizable=*/true);
  return same_view(host, std::move(storage), c10::DispatchKey::PrivateUse1);
}

void replace_memory(const c10::Storage& storage, const c10::Storage& host) {
  storage.set_data_ptr_noswap(take_over(host, storage.device()));
  storage.set_nbytes(host.nbytes());
}

c10::Allocator* pinned_allocator() {
  static auto* const pinned = new PinnedMemory();
  return pinned;
}

bool is_pinned(const void* data) {
  const std::scoped_lock lock(machine().mutex);
  return PinnedMemory::all().contains(data);
}

}  // namespace simulated
