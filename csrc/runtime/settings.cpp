#include "runtime/settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <dlfcn.h>

#include <array>

#include "runtime/launch.h"

namespace samestep {
namespace {

/// The GPU's model name, or "unknown". It asks the driver that torch has already loaded, so that
/// the build needs no CUDA toolkit.
std::string gpu_model(c10::DeviceIndex index) {
  std::array<char, 256> name{};
  if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    const auto get = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
    const auto get_name =
        reinterpret_cast<int (*)(char*, int, int)>(dlsym(driver, "cuDeviceGetName"));
    int device = 0;
    if (get != nullptr && get_name != nullptr && get(&device, index) == 0) {
      get_name(name.data(), name.size() - 1, device);
    }
    dlclose(driver);
  }
  return name[0] == '\0' ? "unknown" : name.data();
}

const char* on_off(bool value) {
  return value ? "on" : "off";
}

}  // namespace

c10::DeviceIndex gpu_count() {
  const auto& cuda = at::detail::getCUDAHooks();
  return cuda.hasCUDA() ? cuda.deviceCount() : c10::DeviceIndex{0};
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

Record platform() {
  const auto gpu = started_gpu();
  Record record;
  record.add("torch", SAMESTEP_TORCH_VERSION).add("cpu", at::get_cpu_capability());
  record.add("gpu", gpu ? gpu_model(gpu->index()) : "none").add("threads", at::get_num_threads());
  return record;
}

Record settings() {
  const at::Context& context = at::globalContext();
  const auto precision = [&](at::Float32Backend backend, at::Float32Op op) {
    return at::precision2str(context.float32Precision(backend, op));
  };
  Record record = platform();
  record.add("deterministic",
             context.deterministicAlgorithms() && context.deterministicAlgorithmsWarnOnly()
                 ? "warn"
                 : on_off(context.deterministicAlgorithms()));
  record.add("cudnn_deterministic", on_off(context.deterministicCuDNN()));
  record.add("cudnn_benchmark", on_off(context.benchmarkCuDNN()));
  record.add("cublas_workspace", env("CUBLAS_WORKSPACE_CONFIG").value_or("unset"));
  record.add("cuda_matmul_precision", precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
  record.add("cuda_conv_precision", precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
  record.add("cpu_matmul_precision", precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL));
  return record;
}

}  // namespace samestep
