// Generators, threads, digests and the guard, for the Python package.
#include <ATen/CPUGeneratorImpl.h>

#include "base/hash.h"
#include "guard/alerts.h"
#include "guard/registry.h"
#include "ops/binding.h"
#include "order/python_twister.h"
#include "runtime/generators.h"
#include "runtime/gpus.h"
#include "runtime/settings.h"
#include "runtime/tensor_digest.h"
#include "runtime/threads.h"

namespace samestep::ops {
namespace {

/// The digest of a nested Python value, given as its tensors and a text for everything else.
uint64_t digest_all(const Tensors& tensors, Text rest) {
  uint64_t hash = hash_text(rest);
  for (const uint64_t one : digest_each(tensors)) {
    hash = absorb(hash, one);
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

/// For the tests, each op in the table of alerts: its site, whether torch's kernel is silent,
/// whether Python avoids it, and whether it has a stand-in.
auto alert_rows() {
  std::vector<std::tuple<std::string, std::string, bool, bool, bool>> rows;
  for (const Alert& alert : alerts()) {
    rows.emplace_back(alert.op, alert.site, alert.silent(), alert.python_avoids(),
                      find_stand_in(alert.op) != nullptr);
  }
  return rows;
}

/// A guard that stop() can end. Python must end it when its `with` block does, and cannot wait for
/// the handle to be collected.
struct LiveGuard final : c10::WarningHandler {
  /// Keeps the guard's warnings for Python, which gives them its own category.
  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  std::optional<DeterministicGuard> guard;
  std::optional<TrainingGuard> training;
  std::vector<std::string> warnings;
};

auto start_guard(bool warn, std::optional<int64_t> threads, std::vector<std::string> allow,
                 bool audit, std::optional<int64_t> stand_ins) {
  registry().in_python = true;
  auto live = handle<LiveGuard>();
  const c10::WarningUtils::WarningHandlerGuard collect(&live->value);
  const GuardMode mode = warn ? GuardMode::Warn : GuardMode::Error;
  live->value.guard.emplace(GuardOptions{
      .mode = mode,
      .threads = threads,
      .allow = std::move(allow),
      .audit = audit,
      .stand_ins = stand_ins ? std::optional(static_cast<StandIns>(*stand_ins)) : std::nullopt});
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
  return std::tuple(fields_of(live.guard->findings()), c10::str(*live.guard));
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

void key_one(const std::optional<at::Generator>& generator, uint64_t key) {
  // torch has no schema for a generator that must be given.
  if (!generator) {
    return;
  }
  // A dataset may derive seeds of its own from initial_seed(), so that stays.
  key_generator(*generator, key, /*keep_seed=*/true);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  define(lib, "_key_generators(Device device, int key) -> ()",
         [](at::Device device, uint64_t key) { key_devices(devices_from(device), key); });
  define(lib, "_set_own_threads(int count) -> int", set_own_threads);
  define(lib, "_digest_all(Tensor[] tensors, str rest) -> int", digest_all);
  define(lib, "_digest_rows(int running, str[] texts, int[] counts, Tensor[] tensors) -> int[]",
         digest_rows);
  define(lib, "_key_generator(Generator? generator, int key) -> ()", key_one);
  define(lib, "_name_torch(str version) -> ()", name_torch);
  define(lib, "_platform() -> str", [] { return platform().json(); });
  define(lib, "_gpu_libraries() -> str", [] { return gpu_libraries().json(); });
  define(lib, "_settings() -> str", [] { return settings().json(); });

  Class<LiveGuard>("_Guard")
      .method("report", guard_report)
      .method("stop", stop_guard)
      .method("warnings", +[](LiveGuard& live) { return live.warnings; });
  define(lib, "_guard(bool warn, int? threads, str[] allow, bool audit, int? stand_ins)",
         start_guard, "_Guard");
  define(lib, "_training_guard()", start_training, "_Guard");
  define(lib, "_alerts() -> ((str, str, bool, bool, bool)[])", alert_rows);
  define(lib, "_note_nccl_group() -> ()", note_nccl_group);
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
