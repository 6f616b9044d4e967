// DeterministicGuard: sets torch's determinism switches, and collects the ops that break the rule.
//
// torch reports a nondeterministic kernel by throwing or, in warn-only mode, through the warning
// handler of the calling thread. Callbacks around every op install the Watcher as that handler, on
// whichever thread runs the op.
//
// In error mode, torch's own exception would allow no exemption and carry no advice. So while an
// op that is allowed or in the table of alerts runs, the callbacks lift torch to warn-only mode.
// The Watcher then records each alert and throws unless it is exempt, so that an exemption never
// covers another op.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <ostream>
#include <span>

#include "base/error.h"
#include "base/lifetime.h"
#include "guard/alerts.h"
#include "guard/gpu_setup.h"
#include "runtime/launch.h"
#include "runtime/plain_scripts.h"
#include "runtime/settings.h"

namespace samestep {

/// One guard's options and findings. The registry's mutex protects the findings.
struct GuardState {
  GuardOptions options;
  std::vector<Finding> findings;
  PlainScripts plain_scripts;
};

namespace {

/// An op's name without its namespace and default overload, so that "torch.ops.aten.put_.default",
/// "aten::put_" and "put_" compare equal.
std::string_view bare(std::string_view op) {
  for (const std::string_view prefix : {"torch.ops.", "aten::", "aten."}) {
    op.remove_prefix(op.starts_with(prefix) ? prefix.size() : 0);
  }
  return op.substr(0, op.ends_with(".default") ? op.size() - 8 : op.size());
}

bool allows(const GuardOptions& options, std::string_view op) {
  return std::ranges::any_of(options.allow,
                             [&](const auto& name) { return bare(name) == bare(op); });
}

/// The live guards of the process, and what to restore when the last one ends.
struct Registry {
  std::mutex mutex;
  /// From the oldest to the newest, which decides the mode and the exemptions.
  std::vector<std::shared_ptr<GuardState>> guards;
  /// Whether the newest guard allows any op. If not, ops outside the table of alerts
  /// skip the mutex.
  std::atomic<bool> any_allowed = false;
  std::atomic<bool> early_nccl_group = false;
  /// How many running ops, on all threads, need torch to be in warn-only mode.
  int lifts = 0;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  /// Whether `callback` is given the ops' arguments. That costs time, and only an audit needs them.
  bool sees_inputs = false;
  /// torch's four switches as they were before the first guard.
  bool algorithms = false;
  bool warn_only = false;
  bool cudnn = false;
  bool benchmark = false;
  /// The thread count from before a guard pinned it; nothing while none does.
  std::optional<int> threads;

  /// Sets torch to throw or to warn, as the newest guard and the running ops require.
  void apply_mode() const {
    if (!guards.empty()) {
      at::globalContext().setDeterministicAlgorithms(
          true, lifts > 0 || guards.back()->options.mode == GuardMode::Warn);
    }
  }
};

constexpr auto& registry = immortal<Registry>;

/// Lists the finding, or counts it if its op is listed already. Returns whether the op is new.
bool add_finding(GuardState& guard, const Finding& finding) {
  const auto known = std::ranges::find(guard.findings, finding.op, &Finding::op);
  if (known != guard.findings.end()) {
    ++known->count;
    return false;
  }
  guard.findings.push_back(finding);
  return true;
}

/// An op that is running on this thread.
struct Frame {
  const char* op = nullptr;
  /// The handler to put back when the op ends. It is null if the Watcher was installed already.
  c10::WarningHandler* displaced = nullptr;
  /// Whether this call is counted in Registry::lifts.
  bool lifted = false;
  /// Whether the audit has counted this call, so that a real alert does not count it again.
  bool audited = false;
};

/// A thread's warning handler while it runs ops under a guard, and the stack of those ops.
class Watcher final : public c10::WarningHandler {
 public:
  /// Ops nested deeper than this get no frame. Their alerts go under the innermost op that has one.
  static constexpr size_t kMaxDepth = 64;
  std::array<Frame, kMaxDepth> frames;
  size_t depth = 0;

  /// The ops that are running on this thread, from the outermost to the innermost.
  std::span<Frame> running() { return {frames.data(), std::min(depth, kMaxDepth)}; }

  /// Whether the innermost op, or any op that called it, is allowed.
  bool exempt(const GuardOptions& options) {
    return std::ranges::any_of(running(), [&](const Frame& f) { return allows(options, f.op); });
  }

  /// Takes torch's alerts, which only their wording tells from other warnings. Other warnings, and
  /// alerts that should be shown, go on to the handler that the Watcher displaced.
  void process(const c10::Warning& warning) override {
    const std::string& message = warning.msg();
    const size_t kernel_end = message.find(" does not have a deterministic implementation");
    const bool alert =
        kernel_end != std::string::npos ||
        message.find("defaults to a non-deterministic algorithm") != std::string::npos;
    if (!alert || report(kernel_end == std::string::npos ? "" : message.substr(0, kernel_end))) {
      const auto outer =
          std::ranges::find_if(running().rbegin(), running().rend(),
                               [](const Frame& f) { return f.displaced != nullptr; });
      outer->displaced->process(warning);
    }
  }

 private:
  /// Lists an alert from the innermost op in every guard, unless it is exempt, and then throws in
  /// error mode. `kernel` is torch's name for the kernel, or empty. Returns whether the warning
  /// should still be shown, which it is once for each op.
  bool report(const std::string& kernel) {
    const Frame& frame = running().back();
    const Alert* alert = find_alert(frame.op);
    const Finding finding{
        .op = frame.op,
        .reason =
            text("{} has no deterministic implementation", kernel.empty() ? frame.op : kernel),
        .count = 1,
        .advice = std::string(alert != nullptr ? alert->advice : "Use another op or device.")};
    const std::scoped_lock lock(registry().mutex);
    const auto& guards = registry().guards;
    if (guards.empty()) {
      return true;
    }
    if (exempt(guards.back()->options) || allows(guards.back()->options, kernel)) {
      return false;
    }
    bool fresh = false;
    for (const auto& guard : guards) {
      if (frame.audited && guard->options.audit) {
        // The audit has already counted this call as one that would alert on CUDA. It did alert, so
        // replace the reason and leave the count.
        const auto guess = std::ranges::find(guard->findings, finding.op, &Finding::op);
        if (guess != guard->findings.end()) {
          guess->reason = finding.reason;
          continue;
        }
      }
      fresh = add_finding(*guard, finding);
    }
    if (guards.back()->options.mode == GuardMode::Error) {
      // The message starts as torch's own does, since those are the words that users search for.
      throw c10::Error(text(R"({} does not have a deterministic implementation, and a samestep )"
                            R"(guard is on. {} Or exempt it: allow "{}".)",
                            kernel.empty() ? frame.op : kernel, finding.advice, finding.op));
    }
    return fresh;
  }
};

/// The calling thread's Watcher.
Watcher& watcher() {
  // It is built in raw storage and never destroyed, because ops may run while the thread exits.
  alignas(Watcher) static thread_local std::array<std::byte, sizeof(Watcher)> storage;
  static thread_local auto* const instance = new (storage.data()) Watcher();
  return *instance;
}

/// Prepares for an op that is in the table of alerts or may be allowed: lifts error mode for it if
/// needed, and lists it in the guards that audit. `alert` is its row, or null.
void consider(const at::RecordFunction& call, const Alert* alert, Frame& frame) {
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  if (all.guards.empty()) {
    return;
  }
  const GuardOptions& newest = all.guards.back()->options;
  if (newest.mode == GuardMode::Error && (alert != nullptr || allows(newest, frame.op))) {
    frame.lifted = true;
    ++all.lifts;
    all.apply_mode();
  }
  if (alert == nullptr || !call.needsInputs() || watcher().exempt(newest) ||
      (alert->applies != nullptr && !alert->applies(call.inputs()))) {
    return;
  }
  frame.audited = true;
  const auto outer = watcher().running().first(watcher().running().size() - 1);
  if (std::ranges::any_of(outer, [&](const Frame& f) { return f.audited && f.op == alert->op; })) {
    return;  // One overload of the op has called another, and the outer call is counted already.
  }
  for (const auto& guard : all.guards) {
    if (guard->options.audit) {
      add_finding(*guard, {.op = frame.op,
                           .reason = "would be nondeterministic on CUDA",
                           .count = 1,
                           .advice = std::string(alert->advice)});
    }
  }
}

/// Called before every op. It pushes the op's frame and installs the Watcher.
std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& call) {
  Watcher& own = watcher();
  if (own.depth++ >= Watcher::kMaxDepth) {
    return nullptr;
  }
  Frame& frame = own.running().back();
  frame = {.op = call.name()};
  if (c10::WarningHandler* current = c10::WarningUtils::get_warning_handler(); current != &own) {
    frame.displaced = current;
    c10::WarningUtils::set_warning_handler(&own);
  }
  const Alert* alert = find_alert(frame.op);
  // resize_ runs inside many kernels, and alerts only for quantized tensors. Unless an audit needs
  // it, spare all those calls the mutex and leave that rare case to torch's own error.
  if (alert != nullptr && !call.needsInputs() && alert->op == "aten::resize_") {
    alert = nullptr;
  }
  if (alert != nullptr || registry().any_allowed.load(std::memory_order_relaxed)) {
    consider(call, alert, frame);
  }
  return nullptr;
}

/// Called after every op. It undoes what enter_op() did.
void leave_op(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
  Watcher& own = watcher();
  if (own.depth == 0) {
    return;
  }
  if (--own.depth >= Watcher::kMaxDepth) {
    return;
  }
  const Frame& frame = own.frames[own.depth];
  if (frame.displaced != nullptr) {
    c10::WarningUtils::set_warning_handler(frame.displaced);
  }
  if (frame.lifted) {
    const std::scoped_lock lock(registry().mutex);
    --registry().lifts;
    registry().apply_mode();
  }
}

/// Brings torch's switches, the thread count and the callbacks in line with the live guards. The
/// caller holds the registry's mutex.
void refresh(Registry& all) {
  std::optional<int64_t> threads;
  bool audit = false;
  for (const auto& guard : all.guards) {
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
    all.callback = at::addGlobalCallback(at::RecordFunctionCallback(enter_op, leave_op)
                                             .needsInputs(audit)
                                             .scopes({at::RecordScope::FUNCTION}));
    all.apply_mode();
  } else {
    context.setDeterministicAlgorithms(all.algorithms, all.warn_only);
  }
  if (old != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(old);
  }
}

}  // namespace

void note_nccl_group() {
  if (!at::globalContext().deterministicAlgorithms()) {
    registry().early_nccl_group = true;
  }
}

DeterministicGuard::DeterministicGuard(GuardOptions options)
    : state_(std::make_shared<GuardState>()) {
  state_->options = std::move(options);
  in_range("deterministic", "threads", state_->options.threads.value_or(1), 1, 4096);
  Registry& all = registry();
  const GpuSetup setup{.cublas_workspace = env("CUBLAS_WORKSPACE_CONFIG"),
                       .cuda_started = started_gpu().has_value(),
                       .early_nccl_group = all.early_nccl_group};
  state_->findings = check_gpu_setup(setup);
  for (const Finding& finding : state_->findings) {
    TORCH_WARN("samestep: ", finding.op, ": ", finding.reason, ". ", finding.advice);
  }
  const std::scoped_lock lock(all.mutex);
  if (!setup.cuda_started && !is_deterministic_workspace(setup.cublas_workspace)) {
    // The variable stays set after the guard, because cuBLAS may have sized a workspace from it.
    setenv("CUBLAS_WORKSPACE_CONFIG", kCublasWorkspace, /*overwrite=*/1);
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
