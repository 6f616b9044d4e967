// Fetches one batch so that its contents do not depend on the rank or the thread that
// does the work.
#pragma once

#include <samestep/data/loader_base.h>

namespace samestep {

/// One batch to fetch: its dataset indices, and everything that its keys are derived from.
struct Job {
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// The position at which the batch starts.
  int64_t position = 0;
  /// Whether the batch comes from an order of batches, so that all its samples share one position.
  bool batched = false;
  std::vector<int64_t> indices;
};

/// Fetches the job's batch on the calling thread, with sample_generator() following the keys. It
/// uses one intra-op thread, because the thread count changes the bits of CPU kernels. Whatever the
/// dataset throws is nested in a DatasetError. If given, `has_gaps` tells whether a sample was
/// empty.
detail::AnyBatch fetch_keyed(detail::Source& source, const Job& job, bool* has_gaps = nullptr);

}  // namespace samestep
