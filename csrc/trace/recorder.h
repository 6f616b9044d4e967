// Sends what a run does to every open trace. All of it is thread-safe, and does nothing when no
// trace is open or in a forked child.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "order/progress.h"
#include "trace/trace_file.h"

namespace samestep::recorder {

/// With `detect_steps`, updates are found by watching ops; otherwise the caller reports them.
std::shared_ptr<TraceFile> open(const TraceFileOptions& options, bool detect_steps);
void close(const std::shared_ptr<TraceFile>& file);

/// What `samestep check` asks of this process, if it runs under it.
std::optional<TraceFileOptions> requested(int64_t rank, int64_t ranks);

bool active();
bool wants_ops();

/// `start` is where a prepared loader took the batch from.
void batch(uint64_t digest, const std::optional<Cursor>& start);
void value(std::string_view name, uint64_t digest);
void op(const Record& line);

/// `others` holds the digests of generators that only the caller can see.
void note_generators(const Record& others);
void begin_update(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& gradients);
void end_update(const std::vector<at::Tensor>& weights, const Record& others);

}  // namespace samestep::recorder
