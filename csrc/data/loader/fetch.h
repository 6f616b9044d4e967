// Fetches one batch so that its contents do not depend on the rank or the thread that
// does the work.
#pragma once

#include <samestep/data/loader/loader_base.h>

#include "order/key.h"

namespace samestep {

/// One batch to fetch: its dataset indices, and everything that its keys are derived from.
struct Job {
  BatchKeys keys;
  std::vector<int64_t> indices;
  /// With OnError::Skip, the spares of each sample; see order/skips.h.
  std::vector<std::shared_ptr<const std::vector<int64_t>>> spares = {};
  /// For a stream, the value of each row. `indices` are then their consecutive positions.
  std::vector<std::shared_ptr<const void>> rows = {};
  /// Whether the portable kernels compute it, or torch's.
  bool portable = false;
};

/// What a fetch has noticed.
struct Remarks {
  /// Whether a sample was empty.
  bool has_gaps = false;
  /// The number in the batch of each sample that was skipped, and what its fetch threw.
  std::vector<std::pair<int64_t, std::string>> skipped = {};
};

/// Fetches the job's batch on the calling thread, with sample_generator() following the keys. It
/// uses one intra-op thread, because the thread count changes the bits of CPU kernels. Whatever the
/// dataset throws, and is not skipped, is nested in a DatasetError.
detail::AnyBatch fetch_keyed(detail::Source& source, const Job& job, Remarks* remarks = nullptr);

/// Calls `work` on one intra-op thread, with sample_generator() and sample_seed() following `key`.
/// `portable` is as in a Job.
void under_key(uint64_t key, bool portable, const std::function<void()>& work);

}  // namespace samestep
