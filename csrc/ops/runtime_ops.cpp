// Generators, threads, digests and the guard, for the Python package.
#include <ATen/CPUGeneratorImpl.h>

#include <cstring>

#include "base/hash.h"
#include "guard/alerts.h"
#include "guard/gpu_setup.h"
#include "ops/binding.h"
#include "runtime/generators.h"
#include "runtime/settings.h"
#include "runtime/tensor_digest.h"
#include "runtime/threads.h"

namespace samestep::ops {
namespace {

/// Fills `numpy_words`, the memory of NumPy's Mersenne twister, with words 312 to 623 of the key.
/// torch's twister gets words 0 to 311, so the two draw different numbers. With `torch_too`, it
/// keys torch's in the same call.
void key_twisters(uint64_t key, const at::Tensor& numpy_words, bool torch_too) {
  TORCH_CHECK(numpy_words.is_cpu() && numpy_words.is_contiguous() &&
              numpy_words.nbytes() == 312 * 8);
  for (uint64_t i = 0; i < 312; ++i) {
    const uint64_t pair = word(key, 312 + i);
    std::memcpy(static_cast<char*>(numpy_words.data_ptr()) + (8 * i), &pair, sizeof pair);
  }
  if (torch_too) {
    key_generator(at::detail::getDefaultCPUGenerator(), key);
  }
}

/// Keys the default generators of the CPU and of `device`, without saving them first.
void key_generators(at::Device device, uint64_t key) {
  for (const at::Generator& generator : default_generators(device)) {
    key_generator(generator, key);
  }
}

/// The digest of a nested Python value, given as its tensors and a text for everything else.
uint64_t digest_all(const Tensors& tensors, Text rest) {
  uint64_t hash = hash_text(rest);
  for (const at::Tensor& tensor : tensors) {
    hash = absorb(hash, digest_any(tensor));
  }
  return hash;
}

auto fields_of(const std::vector<Finding>& findings) {
  std::vector<std::tuple<std::string, std::string, int64_t, std::string>> out;
  out.reserve(findings.size());
  for (const Finding& finding : findings) {
    out.emplace_back(finding.op, finding.reason, finding.count, finding.advice);
  }
  return out;
}

/// The findings that a guard would have for this set-up, without starting one.
auto gpu_findings(const std::optional<std::string>& workspace, bool started, bool early_nccl) {
  return fields_of(check_gpu_setup(
      {.cublas_workspace = workspace, .cuda_started = started, .early_nccl_group = early_nccl}));
}

/// Each op in the table of alerts with the names that torch documents it under, for the tests.
Texts documented_alerts() {
  Texts table;
  for (const Alert& alert : alerts()) {
    table.insert(std::string(alert.op), std::string(alert.documented));
  }
  return table;
}

/// A guard that stop() can end. Python must end it when its `with` block does, and cannot wait for
/// the handle to be collected.
using LiveGuard = std::unique_ptr<DeterministicGuard>;

auto start_guard(bool warn, std::optional<int64_t> threads, std::vector<std::string> allow,
                 bool audit) {
  const GuardMode mode = warn ? GuardMode::Warn : GuardMode::Error;
  return handle<LiveGuard>(std::make_unique<DeterministicGuard>(
      GuardOptions{.mode = mode, .threads = threads, .allow = std::move(allow), .audit = audit}));
}

/// The guard's findings, and the same as a printed table.
auto guard_report(const LiveGuard& guard) {
  require<std::logic_error>(guard != nullptr, "samestep: the guard has stopped.");
  return std::tuple(fields_of(guard->findings()), c10::str(*guard));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  define(lib, "_key_twisters(int key, Tensor numpy_words, bool torch_too) -> ()", key_twisters);
  define(lib, "_key_generators(Device device, int key) -> ()", key_generators);
  define(lib, "_set_own_threads(int count) -> int", set_own_threads);
  define(lib, "_digest_all(Tensor[] tensors, str rest) -> int", digest_all);
  define(lib, "_settings() -> str", [] { return settings().json(); });

  Class<LiveGuard>("_Guard")
      .method("report", guard_report)
      .method("stop", +[](LiveGuard& guard) { guard.reset(); });
  define(lib, "_guard(bool warn, int? threads, str[] allow, bool audit)", start_guard, "_Guard");
  define(lib,
         "_gpu_findings(str? workspace, bool cuda_started, bool early_nccl) -> "
         "((str, str, int, str)[])",
         gpu_findings);
  define(lib, "_alerts() -> Dict(str, str)", documented_alerts);
  define(lib, "_note_nccl_group() -> ()", note_nccl_group);
}

}  // namespace samestep::ops
