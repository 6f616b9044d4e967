// Fetches one batch under its keys.
#pragma once

#include <samestep/data/loader_base.h>

namespace samestep {

struct Job {
  uint64_t seed = 0;
  int64_t epoch = 0;
  int64_t position = 0;
  bool batched = false;
  std::vector<int64_t> indices;
};

/// Runs on one intra-op thread, wherever it is called. Throws DatasetError.
detail::AnyBatch fetch_keyed(detail::Source& source, const Job& job);

}  // namespace samestep
