// What all guards of a process share, since torch's switches belong to the process.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/plain_scripts.h"
#include "determinism/guard/overrides.h"

namespace samestep {

/// One guard's options and findings. The registry's mutex protects the findings.
struct GuardState {
  GuardOptions options;
  std::vector<Finding> findings;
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
  std::atomic<bool> early_nccl_group = false;
  /// Whether the guards are Python's, whose torch.nn.functional avoids some ops on CUDA.
  std::atomic<bool> in_python = false;
  /// How many running ops, on all threads, need torch to be in warn-only mode, and how many need it
  /// not to be. `turn` is notified when either count falls.
  int lifts = 0;
  int strict_ops = 0;
  std::unique_ptr<std::condition_variable> turn = std::make_unique<std::condition_variable>();
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  /// Whether `callback` is given the ops' arguments. That costs time, and only an audit needs them.
  bool sees_inputs = false;
  std::optional<Overrides> overrides;
  /// torch's switches as they were before the first guard.
  bool algorithms = false;
  bool warn_only = false;
  bool cudnn = false;
  bool benchmark = false;
  bool fills_memory = false;
  /// The thread count from before the first guard; nothing while there is none.
  std::optional<int> threads;

  /// Sets torch to throw or to warn, as the newest guard and the running ops require.
  void apply_mode() const;
  StandIns stand_ins() const { return overrides ? overrides->stand_ins() : StandIns::None; }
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

/// Call this when a NCCL group is made. If deterministic mode is off at that moment, every later
/// guard lists the group as a finding, since NCCL reads that mode only once.
void note_nccl_group();

}  // namespace samestep
