// DeterministicGuard: sets torch's determinism switches, and collects the ops that break the rule.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <ostream>

#include "base/error.h"
#include "base/lifetime.h"
#include "guard/registry.h"
#include "guard/watcher.h"
#include "runtime/gpus.h"
#include "runtime/launch.h"

namespace samestep {

namespace {

/// Brings torch's switches, the thread count and the callbacks in line with the live guards. The
/// caller holds the registry's mutex.
void refresh(Registry& all) {
  std::optional<int64_t> threads;
  bool audit = false;
  StandIns stand_ins = StandIns::None;
  for (const auto& guard : all.guards) {
    stand_ins = std::max(stand_ins, guard->options.stand_ins);
    threads = guard->options.threads ? guard->options.threads : threads;
    audit = audit || guard->options.audit;
  }
  if (threads) {
    all.threads = all.threads.value_or(at::get_num_threads());
    at::set_num_threads(static_cast<int>(*threads));
  } else if (const auto before = std::exchange(all.threads, std::nullopt)) {
    at::set_num_threads(*before);
  }
  at::Context& context = at::globalContext();
  const bool on = !all.guards.empty();
  if (!on) {
    all.overrides.reset();
  } else if (!all.overrides || all.stand_ins() != stand_ins) {
    all.overrides.emplace(stand_ins);
  }
  context.setDeterministicCuDNN(on || all.cudnn);
  context.setBenchmarkCuDNN(!on && all.benchmark);
  all.any_allowed = on && !all.guards.back()->options.allow.empty();
  if (on && all.callback != at::INVALID_CALLBACK_HANDLE && audit == all.sees_inputs) {
    all.apply_mode();
    return;
  }
  // Add the new callback before removing the old one, so that no op on another thread runs
  // unwatched in between.
  const at::CallbackHandle old = std::exchange(all.callback, at::INVALID_CALLBACK_HANDLE);
  if (on) {
    all.sees_inputs = audit;
    all.callback = watch_ops(audit);
    all.apply_mode();
  } else {
    context.setDeterministicAlgorithms(all.algorithms, all.warn_only);
  }
  if (old != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(old);
  }
}

void before_fork() {
  immortal<Registry>().mutex.lock();
  // A thread's first op after the guard's callbacks have changed takes a lock of torch's, which in
  // the child may be held for ever. Asking for the callbacks now spares the child that.
  at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
}

void in_child() {
  auto& all = immortal<Registry>();
  // Destroying the old condition would wait for threads that the child does not have.
  std::ignore = all.turn.release();
  all.turn = std::make_unique<std::condition_variable>();
  forget_other_threads(all);
  all.mutex.unlock();
}

}  // namespace

void Registry::apply_mode() const {
  if (!guards.empty()) {
    at::globalContext().setDeterministicAlgorithms(
        true, lifts > 0 || guards.back()->options.mode == GuardMode::Warn);
  }
}

Registry& registry() {
  // A child must not inherit the mutex, or the condition, from a thread that it does not have.
  [[maybe_unused]] static const int registered =
      pthread_atfork(before_fork, [] { immortal<Registry>().mutex.unlock(); }, in_child);
  return immortal<Registry>();
}

void note_nccl_group() {
  if (!at::globalContext().deterministicAlgorithms() && env("NCCL_NVLS_ENABLE") != "0") {
    registry().early_nccl_group = true;
  }
}

DeterministicGuard::DeterministicGuard(GuardOptions options)
    : state_(std::make_shared<GuardState>()) {
  state_->options = std::move(options);
  in_range("deterministic", "threads", state_->options.threads.value_or(1), 1, 4096);
  Registry& all = registry();
  if (all.early_nccl_group) {
    const Finding& finding = state_->findings.emplace_back(Finding{
        .op = "NCCL",
        .reason = "a group was made before the guard, so it may sum in the switch "
                  "(NVLS), in no fixed sequence",
        .count = 1,
        .advice = "Make the guard before the process group, or export NCCL_NVLS_ENABLE=0."});
    TORCH_WARN("samestep: ", finding.op, ": ", finding.reason, ". ", finding.advice);
  }
  const std::scoped_lock lock(all.mutex);
  // torch gives each stream a workspace of its own, so cuBLAS is deterministic at any size. The
  // size does choose among its kernels, and this one keeps the bits of runs that were made with it.
  // The variable stays set after the guard, because cuBLAS may have read it.
  if (!started_gpu()) {
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  }
  if (all.guards.empty()) {
    const at::Context& context = at::globalContext();
    all.algorithms = context.deterministicAlgorithms();
    all.warn_only = context.deterministicAlgorithmsWarnOnly();
    all.cudnn = context.deterministicCuDNN();
    all.benchmark = context.benchmarkCuDNN();
  }
  all.guards.push_back(state_);
  refresh(all);
}

DeterministicGuard::~DeterministicGuard() {
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().guards, state_);
  refresh(registry());
}

std::vector<Finding> DeterministicGuard::findings() const {
  const std::scoped_lock lock(registry().mutex);
  return state_->findings;
}

std::ostream& operator<<(std::ostream& out, const DeterministicGuard& guard) {
  const std::vector<Finding> findings = guard.findings();
  if (findings.empty()) {
    return out << "No nondeterministic op was seen.\n";
  }
  size_t width = 2;
  for (const Finding& finding : findings) {
    width = std::max(width, finding.op.size());
  }
  out << text("{:{}}  count  reason and advice\n", "op", width);
  for (const Finding& finding : findings) {
    out << text("{:{}}  {:5}  {}\n{:{}}  {}\n", finding.op, width, finding.count, finding.reason,
                "", width + 7, finding.advice);
  }
  return out;
}

}  // namespace samestep
