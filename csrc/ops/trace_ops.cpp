// Recording and comparing traces, for the Python package.
#include <samestep/determinism/trace/trace_diff.h>

#include "determinism/trace/op_observer.h"
#include "determinism/trace/recorder.h"
#include "ops/loader_fields.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<Verdict> = std::tuple(
    &Verdict::outcome, &Verdict::summary, &Verdict::cause, &Verdict::step, &Verdict::rank,
    &Verdict::steps_compared, &Verdict::op, &Verdict::shapes, &Verdict::phase, &Verdict::source,
    &Verdict::advice, &Verdict::region, &Verdict::processes, &Verdict::tensors);

namespace {

using OpenTrace = std::shared_ptr<TraceFile>;

/// Opens a trace in `folder`. Without a folder it opens the one that `samestep check` asks for, and
/// the handle is empty if none is asked for. Python reports its optimizer steps itself. The rank
/// and the number of ranks are given if a process group knows them.
auto open_trace(const std::optional<std::string>& folder, bool ops,
                const std::optional<std::tuple<int64_t, int64_t>>& known) {
  const Launch guess = guess_launch();
  const auto [rank, ranks] = known.value_or(std::tuple(guess.rank, guess.ranks));
  const auto options = folder ? TraceFileOptions{.folder = *folder,
                                                 .rank = rank,
                                                 .ranks = ranks,
                                                 .ops_from = ops ? 0 : kNever}
                              : recorder::requested(rank, ranks);
  return handle<OpenTrace>(options ? recorder::open(*options, /*detect_steps=*/false) : nullptr);
}

/// recorder::begin_update(), with None for a parameter that has no gradient.
void begin_update(const Tensors& weights, const c10::List<std::optional<at::Tensor>>& gradients,
                  bool sharded) {
  Tensors all;
  for (const std::optional<at::Tensor> gradient : gradients) {
    all.push_back(gradient.value_or(at::Tensor()));
  }
  recorder::begin_update(weights, all, sharded);
}

void close_trace(OpenTrace& file, bool whole, const std::vector<uint64_t>& last) {
  recorder::close(std::exchange(file, nullptr), whole, last);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<OpenTrace>("_Trace").method("close", close_trace, "whole", "last");
  define(lib, "_trace", open_trace, "folder", "ops", "known");
  define(lib, "_trace_batch", recorder::batch, "digest", "start");
  define(lib, "_trace_value", recorder::value, "name", "digest");
  define(lib, "_trace_generators", recorder::note_generators, "generators");
  define(lib, "_enter_region", enter_region, "name", "source", "inputs", "before");
  define(lib, "_leave_region", leave_region, "outputs");
  define(lib, "_begin_update", begin_update, "weights", "gradients", "sharded");
  define(lib, "_end_update", recorder::end_update, "weights", "buffers", "names", "generators");
  define(lib, "_compare_traces", compare_traces, "a", "b", "rerun");
}

}  // namespace samestep::ops

/// Sets the function that tells a trace the current Python line. An op cannot take a function as an
/// argument, so the package calls this through ctypes.
extern "C" SAMESTEP_API void samestep_set_locator(samestep::Locator locator) {
  samestep::set_locator(locator);
}
