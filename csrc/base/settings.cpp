#include "base/settings.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <fstream>

#include "base/error.h"
#include "base/gpus.h"
#include "base/launch.h"
#include "base/lifetime.h"
#include "base/threads.h"

namespace samestep {
namespace {

const char* on_off(bool value) {
  return value ? "on" : "off";
}

struct TorchVersion {
  /// It is empty in a library that serves several builds of torch, until name_torch() is called.
  std::string name = SAMESTEP_TORCH_VERSION;
};

std::string torch_version() {
  // The top three bytes are the release's three numbers.
  const uint64_t loaded = aoti_torch_abi_version();
  const std::string& name = immortal<TorchVersion>().name;
  return name.empty() ? text("{}.{}.{}", loaded >> 56, (loaded >> 48) & 0xFF, (loaded >> 40) & 0xFF)
                      : name;
}

}  // namespace

void name_torch(const std::string& version) {
  immortal<TorchVersion>().name = version;
}

Record platform() {
  const auto gpu = started_gpu();
  Record record;
  record.add("torch", torch_version()).add("cpu", at::get_cpu_capability());
  record.add("gpu", gpu ? gpu_model(*gpu) : "none").add("threads", training_threads());
  if (gpu && gpu->is_cuda()) {
    const auto tf32 = [](at::Float32Op op) {
      return on_off(at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
                    at::Float32Precision::TF32);
    };
    record.add("tf32_matmul", tf32(at::Float32Op::MATMUL));
    record.add("tf32_conv", tf32(at::Float32Op::CONV));
    for (const Record::Field& library : gpu_libraries().fields()) {
      record.add(library.name, library.value);
    }
  }
  return record;
}

std::string sample_platform() {
  // MKL picks its code by the vendor.
  std::ifstream cpus("/proc/cpuinfo");
  std::string line;
  while (std::getline(cpus, line) && !line.starts_with("vendor_id")) {
  }
  return text("{} {} {}", torch_version(), at::get_cpu_capability(), line);
}

Record settings() {
  const at::Context& context = at::globalContext();
  const auto precision = [&](at::Float32Backend backend, at::Float32Op op) {
    return at::precision2str(context.float32Precision(backend, op));
  };
  Record record = platform();
  const bool on = context.deterministicAlgorithms();
  record.add("deterministic",
             on && context.deterministicAlgorithmsWarnOnly() ? "warn" : on_off(on));
  record.add("cudnn_deterministic", on_off(context.deterministicCuDNN()));
  record.add("cudnn_benchmark", on_off(context.benchmarkCuDNN()));
  record.add("cublas_workspace", env("CUBLAS_WORKSPACE_CONFIG").value_or("unset"));
  record.add("cuda_matmul_precision", precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
  record.add("cuda_conv_precision", precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
  record.add("cpu_matmul_precision", precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL));
  return record;
}

}  // namespace samestep
