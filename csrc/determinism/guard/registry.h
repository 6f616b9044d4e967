// What all guards of a process share, since torch's switches belong to the process. guard.cpp keeps
// the registry, watcher.cpp watches the ops, and overrides.cpp replaces their kernels.
#pragma once

#include <ATen/record_function.h>
#include <samestep/determinism/guard/guard.h>
#include <torch/library.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/plain_scripts.h"

namespace samestep {

/// One guard's options and findings. The registry's mutex protects the findings.
struct GuardState {
  GuardOptions options;
  std::vector<Finding> findings;
  /// When it began, on native_ops_clock().
  int64_t began = 0;
  /// It is empty for the default guard, which one thread may begin and another end.
  std::optional<PlainScripts> plain_scripts;
};

/// The live guards of the process, and what to restore when the last one ends.
struct Registry {
  std::mutex mutex;
  /// From the oldest to the newest, which decides the mode and the exemptions.
  std::vector<std::shared_ptr<GuardState>> guards;
  /// How many TrainingGuards live, and the guard that stands for them while there is no other.
  int trainings = 0;
  std::shared_ptr<GuardState> fallback;
  /// Whether the newest guard allows any op. If not, ops outside the table of alerts
  /// skip the mutex.
  std::atomic<bool> any_allowed = false;
  /// See note_nccl_group().
  std::atomic<bool> early_nccl_group = false;
  /// Whether the guards are Python's, whose torch.nn.functional avoids some ops on CUDA.
  std::atomic<bool> in_python = false;
  /// How many running ops, on all threads, need torch to be in warn-only mode, and how many need it
  /// not to be; watcher.cpp tells why. `turn` is notified when either count falls.
  int lifts = 0;
  int strict_ops = 0;
  std::unique_ptr<std::condition_variable> turn = std::make_unique<std::condition_variable>();
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  /// Whether `callback` is given the ops' arguments. That costs time, and only an audit needs them.
  bool sees_inputs = false;
  /// The result of override_kernels() while a guard is on, and the choice that it was made with.
  std::optional<torch::Library> overrides;
  StandIns stand_ins = StandIns::None;
  /// The result of override_lstm() while the guards choose portable kernels.
  std::optional<torch::Library> lstm;
  /// The result of watch_sums() while a guard is on, if there is an early group.
  std::optional<torch::Library> sums;
  /// torch's switches as they were before the first guard.
  bool algorithms = false;
  bool warn_only = false;
  bool cudnn = false;
  bool benchmark = false;
  bool fills_memory = false;
  /// Whether the values above have been taken, which they are while any guard lives.
  bool has_switches = false;
  /// The program's own thread count, while the guards pin another.
  std::optional<int> threads;

  /// Sets torch to throw or to warn, as the newest guard and the running ops require.
  void apply_mode() const;
};

/// While one lives, a guard is on: the program's, or else the default one. That has the default
/// options, except that it lets ops run which only a GPU would make nondeterministic, if no GPU is
/// in use. Making one while another lives costs next to nothing.
class TrainingGuard : NotCopyable {
 public:
  TrainingGuard();
  ~TrainingGuard();
};

/// The process's one Registry, which a fork leaves usable in the child.
Registry& registry();

/// Call this for a NCCL group that the program has made. NCCL reads torch's deterministic mode only
/// once. So if that is off now, later guards list the sums that NCCL makes under them as a finding.
void note_nccl_group();

/// Lists a finding in all guards, and warns of it the first time. Do not hold the mutex.
void report_finding(const Finding& finding);

/// Starts to watch every op on every thread, until the handle is given to at::removeCallback(). An
/// audit needs the ops' `inputs`.
at::CallbackHandle watch_ops(bool inputs);

/// In the child of a fork, where no other thread exists, takes their ops off the registry's counts.
void forget_other_threads(Registry& all);

/// Replaces torch's kernels for the ops in the table of alerts, until the result is destroyed. Only
/// one result may live at a time. The dispatcher does not allow for an op that runs on another
/// thread while its kernel changes.
torch::Library override_kernels(StandIns stand_ins);

/// Does the same for c10d's reductions on the accelerator, to report those that NCCL may round
/// differently in each run.
torch::Library watch_sums();

}  // namespace samestep
