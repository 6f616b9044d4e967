// One optimizer step's worth of data on one rank.
#pragma once

#include <cstdint>
#include <vector>

namespace samestep {

struct MicroBatch {
  /// Its place in the step, from 0.
  int64_t slot = 0;
  int64_t position = 0;
  int64_t samples = 0;
  /// Seeds the generators that it runs under.
  uint64_t key = 0;
};

struct StepInfo {
  int64_t epoch = 0;
  int64_t position = 0;
  /// The micro-batches of a full step, on all ranks together.
  int64_t slots = 1;
  /// What the step was sharded for.
  int64_t ranks = 1;
  int64_t rank = 0;
  /// This rank's, in order. There may be none.
  std::vector<MicroBatch> micro_batches = {};
};

template <typename Batch>
struct Step : StepInfo {
  /// One for each of `micro_batches`.
  std::vector<Batch> batches;
};

}  // namespace samestep
