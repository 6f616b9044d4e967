// Sends what a run does to every open trace. All of it is thread-safe, and does nothing when no
// trace is open or in a forked child.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "base/launch.h"
#include "determinism/trace/trace_file.h"
#include "order/progress.h"

namespace samestep::recorder {

/// Starts a trace in `folder`, which records each op too if `ops` is set. Without a folder, it
/// starts the trace that `samestep check` asks for through the environment, or returns null if none
/// is asked for. Throws std::invalid_argument if the file cannot be made.
///
/// With `detect_steps`, optimizer steps are found by watching ops. Otherwise the caller reports
/// them with begin_update() and end_update().
std::shared_ptr<TraceFile> open(const std::optional<std::string>& folder, bool ops,
                                const Launch& launch, bool detect_steps);
/// Ends a trace. If the run is `whole`, the trace gets the digests of its `last` tensors and an
/// end. Otherwise it is left as a kill would leave it. A file that is null or already closed is
/// ignored.
void close(const std::shared_ptr<TraceFile>& file, bool whole, const std::vector<uint64_t>& last);

/// Whether any trace is open.
bool active();
/// Whether any open trace records the ops of its present step.
bool wants_ops();

/// Records a batch's digest. `start` is its epoch and position, if a prepared loader gave it.
void batch(uint64_t digest, const std::optional<Cursor>& start);
/// Records the digest of a value that the user has named.
void value(std::string_view name, uint64_t digest);
/// Writes the line of an op or a collective to those traces that record ops.
void op(const Record& line);

/// Remembers where the generators stand, so that end_update() can tell which have moved. `others`
/// holds the digests of those that only the caller can see, such as NumPy's.
void note_generators(const Record& others);
/// Call this just before the optimizer writes. It records the gradients, any change of settings
/// and, in a trace's first step, the initial weights. With `sharded`, those are this rank's parts.
void begin_update(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& gradients,
                  bool sharded = false);
/// Call this once the optimizer has written. It records the weights, the models' buffers and the
/// generators, and ends the step. `names` are the buffers', if they have any. `others` is as in
/// note_generators(). After a trace's `stop_after` steps, the process exits.
void end_update(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& buffers,
                const std::string& names, const Record& others);

}  // namespace samestep::recorder
