// Generators, threads, digests and the guard, for the Python package.
#include <ATen/CPUGeneratorImpl.h>

#include "base/generators.h"
#include "base/gpus.h"
#include "base/hash.h"
#include "base/python_twister.h"
#include "base/tensor_digest.h"
#include "base/threads.h"
#include "determinism/guard/alerts.h"
#include "determinism/guard/registry.h"
#include "determinism/kernels/portable/choice.h"
#include "determinism/settings.h"
#include "ops/binding.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<Finding> =
    std::tuple(&Finding::op, &Finding::reason, &Finding::count, &Finding::advice);
template <>
inline constexpr auto kFields<GuardOptions> =
    std::tuple(&GuardOptions::mode, &GuardOptions::threads, &GuardOptions::allow,
               &GuardOptions::audit, &GuardOptions::stand_ins, &GuardOptions::portable);

namespace {

/// The digest of a nested Python value, given as its tensors and a text for everything else.
uint64_t digest_nested(const Tensors& tensors, Text rest) {
  return digest_all(hash_text(rest), tensors);
}

/// For the tests, each op in the table of alerts: its site, whether torch's kernel is silent,
/// whether Python avoids it, and whether it has a stand-in.
auto alert_rows() {
  return transformed(alerts() | std::views::values, [](const Alert& alert) {
    return std::tuple(alert.op, alert.site, alert.silent(), alert.python_avoids(),
                      find_stand_in(alert.op) != nullptr);
  });
}

/// A guard that stop() can end. Python must end it when its `with` block does, and cannot wait for
/// the handle to be collected.
struct LiveGuard {
  std::optional<DeterministicGuard> guard;
  std::optional<TrainingGuard> training;
};

auto start_guard(const GuardOptions& options) {
  registry().in_python = true;
  auto live = handle<LiveGuard>();
  live->value.guard.emplace(options);
  return live;
}

auto start_training() {
  registry().in_python = true;
  auto live = handle<LiveGuard>();
  live->value.training.emplace();
  return live;
}

void stop_guard(LiveGuard& live) {
  live.guard.reset();
  live.training.reset();
}

/// Python asks only while the guard is on.
auto guard_report(const LiveGuard& live) {
  if (!live.guard) {
    fail<std::logic_error>("samestep: the guard has stopped.");
  }
  return std::tuple(live.guard->findings(), c10::str(*live.guard), live.guard->native_ops());
}

/// Continues a running digest over rows, and returns its value after each. Row i consists of
/// `texts[i]` and the next `counts[i]` of the tensors.
Integers digest_rows(uint64_t running, const std::vector<std::string>& texts,
                     const Integers& counts, const Tensors& tensors) {
  Integers after;
  for (size_t row = 0, next = 0; row < texts.size(); ++row) {
    const auto count = static_cast<size_t>(counts.at(row));
    running = digest_row(running, texts[row], at::ArrayRef(tensors).slice(next, count));
    next += count;
    after.push_back(to_python(running));
  }
  return after;
}

/// The generator is optional only because torch has no schema for one that must be given.
void key_one(const std::optional<at::Generator>& generator, uint64_t key) {
  // A dataset may derive seeds of its own from initial_seed(), so that stays.
  key_generator(generator.value_or(at::Generator()), key, /*keep_seed=*/true);
}

void key_all(at::Device device, uint64_t key) {
  key_devices(devices_from(device), key);
}

/// set_own_kernels(), with numbers for the choices.
std::optional<int64_t> swap_own_kernels(std::optional<int64_t> kernels) {
  const std::optional<Kernels> before =
      set_own_kernels(kernels ? std::optional(static_cast<Kernels>(*kernels)) : std::nullopt);
  return before ? std::optional(static_cast<int64_t>(*before)) : std::nullopt;
}

std::optional<int64_t> take_fetch_kernels(bool portable) {
  if (portable) {
    install_portable_kernels();
  }
  return swap_own_kernels(static_cast<int64_t>(fetch_kernels(portable)));
}

/// Whether a guard is on, and leaves the thread count to the program.
bool threads_are_free() {
  const CpuChoice cpu = guarded_cpu;
  return cpu.is_made && cpu.threads == 0;
}

void report_if_watched(Text op) {
  if (const Kernels kernels = kernels_in_force(); kernels != Kernels::Torch) {
    report_native_op(op, kernels);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<SavedGenerators>("_SavedGenerators").method("swap", &SavedGenerators::swap);
  define(lib, "_save_generators", handle_of<SavedGenerators>);
  define(lib, "_key_generators", key_all, "device", "key");
  define(lib, "_key_generator", key_one, "generator", "key");
  define(lib, "_set_own_threads", set_own_threads, "count");
  define(lib, "_digest_all", digest_nested, "tensors", "rest");
  define(lib, "_digest_each", [](const Tensors& all) { return digest_each(all); }, "tensors");
  define(lib, "_digest_rows", digest_rows, "running", "texts", "counts", "tensors");
  define(lib, "_version", [] { return std::string(SAMESTEP_VERSION); });
  define(lib, "_name_torch", name_torch, "version");
  define(lib, "_platform", [] { return saved_platform().json(); });
  define(lib, "_gpu_libraries", [] { return gpu_libraries().json(); });
  define(lib, "_settings", [] { return settings().json(); });

  Class<LiveGuard>("_Guard").method("report", guard_report).method("stop", stop_guard);
  define(lib, "_guard", start_guard, "options");
  define(lib, "_training_guard", start_training);
  define(lib, "_kernels_are_portable", [] { return is_portable(kernels_in_force()); });
  define(lib, "_late_kernels_warning", late_kernels_warning, "portable");
  define(lib, "_threads_are_free", threads_are_free);
  define(lib, "_take_fetch_kernels", take_fetch_kernels, "portable");
  define(lib, "_set_own_kernels", swap_own_kernels, "kernels");
  define(lib, "_report_native_op", report_if_watched, "op");
  define(lib, "_alerts", alert_rows);
  define(lib, "_note_nccl_group", note_nccl_group);
}

}  // namespace samestep::ops

/// Keys the Mersenne Twister of Python's `random`, and NumPy's unless that is null. With
/// `torch_too` it keys torch's as well. This is done for every sample, and the call of an op would
/// take longer than the work, so it goes through ctypes.
extern "C" SAMESTEP_API void samestep_key_twisters(uint64_t key, uint32_t* python, uint32_t* numpy,
                                                   bool torch_too) {
  // An index of 624 says that all words are used, as after seeding. Python keeps it before them.
  python[0] = 624;
  samestep::seed_as_python(key, python + 1);
  if (numpy != nullptr) {
    samestep::fill_words(key, 312, 312, numpy);
    numpy[624] = 624;
  }
  if (torch_too) {
    samestep::key_generator(at::detail::getDefaultCPUGenerator(), key);
  }
}
