#include "base/gpus.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/ones.h>
#include <dlfcn.h>

#include <array>
#include <unordered_set>

#include "base/error.h"
#include "base/error_text.h"
#include "base/hash.h"
#include "base/launch.h"
#include "base/lifetime.h"
#include "base/unobserved.h"

namespace samestep {
namespace {

/// Calls a function of a loaded `library`, or of one that it needs. Returns whether there is such a
/// function and it has returned 0, which means success in all of NVIDIA's libraries.
template <typename... Args>
bool ask(const char* library, const char* name, Args... args) {
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (loaded == nullptr) {
    return false;
  }
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(loaded, name));
  const bool answered = function != nullptr && function(args...) == 0;
  dlclose(loaded);
  return answered;
}

constexpr const char* kDriver = "libcuda.so.1";
constexpr const char* kTorchCuda = "libtorch_cuda.so";
/// Under ROCm, torch calls AMD's GPUs CUDA devices too.
constexpr const char* kTorchRocm = "libtorch_hip.so";

/// Asks NVIDIA's driver or AMD's about a GPU. Their functions take the GPU's handle last.
template <typename... Args>
bool ask_driver(c10::Device gpu, const char* nvidia, const char* amd, Args... args) {
  int handle = 0;
  return gpu.is_cuda() && ((ask(kDriver, "cuDeviceGet", &handle, int{gpu.index()}) &&
                            ask(kDriver, nvidia, args..., handle)) ||
                           (ask(kTorchRocm, "hipDeviceGet", &handle, int{gpu.index()}) &&
                            ask(kTorchRocm, amd, args..., handle)));
}

/// The accelerator's allocator, or null if it keeps no statistics.
c10::DeviceAllocator* gpu_allocator() {
  return gpu_type() == c10::kCPU
             ? nullptr
             : dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(gpu_type()));
}

/// The version that cuDNN or cuBLAS gives through `function`, whose properties 0 to 2 are its
/// parts.
std::string version_by_property(const char* function) {
  std::array<int, 3> parts{};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!ask(kTorchCuda, function, static_cast<int>(i), &parts[i])) {
      return "unknown";
    }
  }
  return text("{}.{}.{}", parts[0], parts[1], parts[2]);
}

std::string nccl_version() {
  int code = 0;
  return ask(kTorchCuda, "ncclGetVersion", &code)
             ? text("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
             : "unknown";
}

}  // namespace

c10::DeviceType gpu_type() {
  return at::getAccelerator().value_or(c10::kCPU);
}

c10::DeviceIndex gpu_count() {
  // On a machine without a GPU, torch's fake tensors register a pretended one, which is counted.
  const bool available = gpu_type() != c10::kCPU &&
                         at::globalContext().getAcceleratorHooksInterface(gpu_type()).isAvailable();
  return available ? at::accelerator::deviceCount() : c10::DeviceIndex{0};
}

c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted,
                          std::optional<int64_t> ranks) {
  // Counting GPUs starts the driver, which a program that asks for the CPU must be spared.
  if (wanted ? !at::isAccelerator(wanted->type()) : gpu_count() == 0) {
    return wanted.value_or(c10::kCPU);
  }
  c10::Device device = wanted.value_or(gpu_type());
  const int64_t visible = device.type() == gpu_type() ? gpu_count() : 0;
  Launch launch = find_launch().value_or(Launch{});
  launch = launch.ranks == ranks.value_or(launch.ranks) ? launch : Launch{};
  const std::optional<int64_t> own = gpu_of(launch, visible);
  require(device.has_index() ? device.index() < visible : own.has_value(),
          "{}: each local rank needs a GPU of its own; got {} local ranks on {}, and {} GPUs. "
          "Start fewer ranks here, or pass the CPU as the device.",
          who, std::max(launch.local_ranks, launch.local_rank + 1), device.str(), visible);
  if (!device.has_index()) {
    const bool placed = launch.ranks > 1 || launch.local_rank > 0;
    device.set_index(placed ? static_cast<c10::DeviceIndex>(own.value_or(0))
                            : at::accelerator::getDeviceIndex());
  }
  return device;
}

bool gpus_in_use() {
  c10::DeviceAllocator* allocator = gpu_allocator();
  return allocator != nullptr ? allocator->initialized() : gpu_count() > 0;
}

void require_float64(std::string_view who, c10::Device device) try {
  using Tried = Locked<std::unordered_set<c10::Device>>;
  if (!device.is_cpu() && !Tried()->contains(device)) {
    const Unobserved unobserved;
    at::ones({1}, at::dtype(at::kDouble).device(device)).sqrt_();
    Tried()->insert(device);
  }
} catch (const c10::OutOfMemoryError&) {
  throw;
} catch (const std::exception& error) {
  fail(
      "{}: weights and norms are added up in float64, and the device {} cannot do that: {} "
      "Train on another device, or on the CPU.",
      who, device.str(), error_text(error));
}

bool has_room_for(c10::Device gpu, int64_t bytes) try {
  c10::DeviceAllocator* allocator = gpu_allocator();
  if (allocator == nullptr) {
    return false;
  }
  const auto stats = allocator->getDeviceStats(gpu.index());
  const auto free = static_cast<int64_t>(allocator->getMemoryInfo(gpu.index()).first);
  // What other processes hold is neither free nor reserved here.
  return stats.allocated_bytes[0].peak + bytes <= (free + stats.reserved_bytes[0].current) / 4 * 3;
} catch (const c10::NotImplementedError&) {
  return false;
}

bool is_started(c10::Device gpu) {
  return gpus_in_use() && at::globalContext()
                              .getAcceleratorHooksInterface(gpu.type())
                              .hasPrimaryContext(gpu.index());
}

std::optional<c10::Device> started_gpu() {
  const int64_t count = gpus_in_use() ? gpu_count() : 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto index =
        static_cast<c10::DeviceIndex>((at::accelerator::getDeviceIndex() + i) % count);
    if (const c10::Device gpu(gpu_type(), index); is_started(gpu)) {
      return gpu;
    }
  }
  return std::nullopt;
}

std::string gpu_model(c10::Device gpu) {
  std::array<char, 256> name{};
  return ask_driver(gpu, "cuDeviceGetName", "hipDeviceGetName", name.data(), int{name.size() - 1})
             ? name.data()
             : c10::DeviceTypeName(gpu.type(), /*lower_case=*/true);
}

std::string gpu_identity(c10::Device device) {
  std::array<uint64_t, 2> uuid{};
  // NCCL takes ranks with different host ids to be on different machines, and lets them share. Some
  // of AMD's GPUs have no such number, and give zeros.
  const bool known = ask_driver(device, "cuDeviceGetUuid_v2", "hipDeviceGetUuid", uuid.data()) &&
                     uuid[0] != uuid[1];
  return known ? text("the GPU {}{}{}", hex(uuid[0]), hex(uuid[1]), env("NCCL_HOSTID").value_or(""))
               : "";
}

const Record& gpu_libraries() {
  static const Record versions = Record()
                                     .add("cudnn", version_by_property("cudnnGetProperty"))
                                     .add("cublas", version_by_property("cublasGetProperty"))
                                     .add("nccl", nccl_version());
  return versions;
}

}  // namespace samestep
