// Recording and comparing traces, for the Python package.
#include <samestep/determinism/trace_diff.h>

#include "ops/binding.h"
#include "runtime/tensor_digest.h"
#include "trace/op_observer.h"
#include "trace/recorder.h"

namespace samestep::ops {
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

/// Records a batch. `epoch` is given only for a batch from a prepared loader.
void trace_batch(uint64_t digest, std::optional<int64_t> epoch, int64_t position) {
  recorder::batch(
      digest, epoch ? std::optional(Cursor{.epoch = *epoch, .position = position}) : std::nullopt);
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

void close_trace(OpenTrace& file, bool whole, const Integers& last) {
  recorder::close(std::exchange(file, nullptr), whole, {last.begin(), last.end()});
}

Integers digests_of(const Tensors& tensors) {
  const std::vector<uint64_t> digests = digest_each(tensors);
  return {digests.begin(), digests.end()};
}

auto compare(Text a, Text b, bool rerun) {
  const Verdict v = compare_traces(a, b, rerun);
  return std::tuple(to_python(v.outcome), v.summary, v.cause, v.step, v.rank, v.steps_compared,
                    v.op, v.shapes, v.phase, v.source, v.advice, v.region, v.processes, v.tensors);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<OpenTrace>("_Trace").method("close", close_trace, "whole", "last");
  define(lib, "_trace(str? folder, bool ops, (int, int)? known)", open_trace, "_Trace");
  define(lib, "_trace_batch(int digest, int? epoch, int position) -> ()", trace_batch);
  define(lib, "_digest_each(Tensor[] tensors) -> int[]", digests_of);
  define(lib, "_enter_region(str name, str source, Tensor[] inputs, int before) -> int",
         enter_region);
  define(lib, "_leave_region(Tensor[] outputs) -> ()", leave_region);
  define(lib, "_trace_value(str name, int digest) -> ()", recorder::value);
  define(lib, "_trace_generators(Dict(str, str) generators) -> ()", recorder::note_generators);
  define(lib, "_begin_update(Tensor[] weights, Tensor?[] gradients, bool sharded) -> ()",
         begin_update);
  define(
      lib,
      "_end_update(Tensor[] weights, Tensor[] buffers, str names, Dict(str, str) generators) -> ()",
      recorder::end_update);
  define(lib,
         "_compare_traces(str a, str b, bool rerun) -> "
         "(int status, str summary, str cause, int step, int rank, int steps_compared, "
         "str op, str shapes, str phase, str source, str[] advice, str region, int processes, int "
         "tensors)",
         compare);
}

}  // namespace samestep::ops

/// Sets the function that tells a trace the current Python line. An op cannot take a function as an
/// argument, so the package calls this through ctypes.
extern "C" SAMESTEP_API void samestep_set_locator(samestep::Locator locator) {
  samestep::set_locator(locator);
}
