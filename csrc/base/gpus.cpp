#include "base/gpus.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <dlfcn.h>

#include <array>

#include "base/error.h"
#include "base/hash.h"
#include "base/launch.h"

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

c10::DeviceIndex gpu_count() {
  const auto& cuda = at::detail::getCUDAHooks();
  return cuda.hasCUDA() ? cuda.deviceCount() : c10::DeviceIndex{0};
}

c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted) {
  // Counting GPUs starts the CUDA driver, which a program that asks for the CPU must be spared.
  if (wanted ? !wanted->is_cuda() : gpu_count() == 0) {
    return wanted.value_or(c10::kCPU);
  }
  c10::Device device = wanted.value_or(c10::kCUDA);
  const std::optional<Launch> found = find_launch();
  const Launch launch = found.value_or(Launch{});
  const std::optional<int64_t> own = gpu_of(launch, gpu_count());
  require(device.has_index() ? device.index() < gpu_count() : own.has_value(),
          "{}: each local rank needs a GPU of its own; got {} local ranks on {}, and {} GPUs. "
          "Start fewer ranks here, or pass the CPU as the device.",
          who, std::max(launch.local_ranks, launch.local_rank + 1), device.str(),
          int64_t{gpu_count()});
  if (!device.has_index()) {
    device.set_index(found ? static_cast<c10::DeviceIndex>(own.value_or(0))
                           : at::detail::getCUDAHooks().getCurrentDevice());
  }
  return device;
}

bool is_started(c10::Device gpu) {
  return at::detail::getCUDAHooks().hasPrimaryContext(gpu.index());
}

std::optional<c10::Device> started_gpu() {
  const auto& cuda = at::detail::getCUDAHooks();
  const c10::DeviceIndex count = gpu_count();
  if (count > 0 && cuda.hasPrimaryContext(cuda.getCurrentDevice())) {
    return c10::Device(c10::kCUDA, cuda.getCurrentDevice());
  }
  for (c10::DeviceIndex i = 0; i < count; ++i) {
    if (cuda.hasPrimaryContext(i)) {
      return c10::Device(c10::kCUDA, i);
    }
  }
  return std::nullopt;
}

std::string gpu_model(c10::Device gpu) {
  std::array<char, 256> name{};
  int handle = 0;
  const bool known = ask(kDriver, "cuDeviceGet", &handle, int{gpu.index()}) &&
                     ask(kDriver, "cuDeviceGetName", name.data(), int{name.size() - 1}, handle);
  return known ? name.data() : "unknown";
}

std::string gpu_identity(c10::Device device) {
  std::array<uint64_t, 2> uuid{};
  int handle = 0;
  if (!device.is_cuda() || !ask(kDriver, "cuDeviceGet", &handle, int{device.index()}) ||
      !ask(kDriver, "cuDeviceGetUuid_v2", uuid.data(), handle)) {
    return "";
  }
  // NCCL takes ranks with different host ids to be on different machines, and lets them share.
  return text("the GPU {}{}{}", hex(uuid[0]), hex(uuid[1]), env("NCCL_HOSTID").value_or(""));
}

const Record& gpu_libraries() {
  static const Record versions = Record()
                                     .add("cudnn", version_by_property("cudnnGetProperty"))
                                     .add("cublas", version_by_property("cublasGetProperty"))
                                     .add("nccl", nccl_version());
  return versions;
}

}  // namespace samestep
