#include "determinism/settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>
#include <fstream>

#include "base/error.h"
#include "base/gpus.h"
#include "base/launch.h"
#include "base/lifetime.h"
#include "base/lists.h"
#include "determinism/kernels/portable/choice.h"
#include "order/identity.h"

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

/// The CPU's vendor and model. On x86 it asks the CPU itself, as MKL does when it picks its
/// kernels.
std::string read_cpu_model() {
  std::string words;
#ifdef __x86_64__
  const auto append = [&](std::initializer_list<unsigned> registers) {
    words.append(reinterpret_cast<const char*>(registers.begin()),
                 sizeof(unsigned) * registers.size());
  };
  for (const unsigned leaf : {0U, 0x8000'0002U, 0x8000'0003U, 0x8000'0004U}) {
    std::array<unsigned, 4> values = {};
    auto& [a, b, c, d] = values;
    __get_cpuid(leaf, &a, &b, &c, &d);
    leaf == 0 ? append({b, d, c, 0}) : append({a, b, c, d});
  }
  std::ranges::replace(words, '\0', ' ');
#else
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line) && !line.empty();) {
    if (line.starts_with("CPU implementer") || line.starts_with("CPU part")) {
      words += line.substr(line.find(':') + 1);
    }
  }
#endif
  return joined(words_of(words), " ");
}

const std::string& cpu_model() {
  static const auto* const model = new std::string(read_cpu_model());
  return *model;
}

/// The choice on which this program's weights depend: the guards', or else the reducer's.
CpuChoice training_cpu() {
  const CpuChoice guarded = guarded_cpu;
  return guarded.is_made ? guarded : trained_cpu.load();
}

/// platform(), which with `whole` has the CPU even if nothing depends on it yet.
Record describe_platform(bool whole) {
  const auto gpu = started_gpu();
  const CpuChoice cpu = training_cpu();
  Record record;
  record.add("torch", torch_version()).add("kernels", cpu.portable ? "portable" : "torch");
  if (whole || !runs_on_any_cpu()) {
    record.add("cpu", at::get_cpu_capability()).add("cpu_model", cpu_model());
  }
  record.add("gpu", gpu ? gpu_model(*gpu) : "none");
  if (!cpu.portable) {
    record.add("threads", cpu.threads > 0 ? cpu.threads : at::get_num_threads());
  }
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

/// Whether a run that saved this has trained on the CPU with torch's kernels. One that does not say
/// which kernels it had is older than ours.
bool had_torch_kernels(const Record& saved) {
  return saved.get("gpu") == "none" && saved.get("kernels") != "portable";
}

std::string changed_kernels(bool to_portable) {
  return to_portable
             ? changed_setting("choice of CPU kernels", "torch", "portable") +
                   " To go on with the same bits, train under deterministic(portable=False)."
             : changed_setting("choice of CPU kernels", "portable", "torch");
}

std::atomic<bool> resumed_with_torch_kernels = false;

}  // namespace

bool runs_on_any_cpu() {
  return training_cpu().portable && native_ops().empty();
}

std::string cpu_name() {
  return text("{} with {}", cpu_model(), at::get_cpu_capability());
}

void name_torch(const std::string& version) {
  immortal<TorchVersion>().name = version;
}

Record platform() {
  return describe_platform(/*whole=*/false);
}

Record saved_platform() {
  Record record = platform();
  if (const std::vector<std::string> ops = native_ops(); training_cpu().portable && !ops.empty()) {
    record.add("native_ops", joined(ops, " "));
  }
  return record;
}

std::vector<std::string> changed_platform(const Record& saved, bool gpu_may_come) {
  const CpuChoice cpu = training_cpu();
  std::vector<std::string> warnings;
  if (cpu.is_made && saved.get("gpu") == "none" && had_torch_kernels(saved) == cpu.portable) {
    warnings.push_back(changed_kernels(cpu.portable));
  }
  const Record now = describe_platform(/*whole=*/true);
  for (const auto& [name, value, quoted] : now.fields()) {
    // With torch's kernels, a program that has yet to make its guard is going to use one thread.
    const bool undecided = name == "threads" && saved.get(name) == "1" && !cpu.is_made;
    const bool not_yet = name == "gpu" && value == "none" && gpu_may_come && gpu_count() > 0;
    if (name == "kernels" || !saved.has(name) || saved.get(name) == value || undecided || not_yet) {
      continue;
    }
    warnings.push_back(changed_setting(name, saved.get(name), value));
    if (name.starts_with("cpu") && saved.has("native_ops")) {
      warnings.back() += text(
          " These ops ran torch's own kernels: {}. If a loader's transforms use them, prepare it "
          "under deterministic().",
          printable(saved.get("native_ops")));
    }
  }
  return warnings;
}

void note_resume(const Record& saved) {
  resumed_with_torch_kernels = had_torch_kernels(saved) && !training_cpu().is_made;
}

std::optional<std::string> late_kernels_warning(bool portable) {
  const bool warns = resumed_with_torch_kernels.exchange(false) && portable;
  return warns ? std::optional(changed_kernels(/*to_portable=*/true)) : std::nullopt;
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
