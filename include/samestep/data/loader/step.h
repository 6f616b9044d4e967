// Describes the data that one rank gets for one optimizer step.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace samestep {

/// Describes one micro-batch of a step. None of its fields depends on the number of ranks.
struct MicroBatch {
  /// The micro-batch's number in its step, counted from 0 over all ranks.
  int64_t slot = 0;
  /// The position in the epoch's order at which the micro-batch starts.
  int64_t position = 0;
  /// The number of samples in the micro-batch.
  int64_t samples = 0;
  /// The key with which GradientReducer seeds torch's generators for this micro-batch.
  uint64_t key = 0;
  /// Whether some of the samples were empty optionals, which a collation is likely to drop.
  bool has_gaps = false;
};

/// The part of a Step that does not depend on the type of its batches.
struct StepInfo {
  /// The epoch that the step belongs to.
  int64_t epoch = 0;
  /// The position at which the step starts, which is the same on all ranks.
  int64_t position = 0;
  /// The number of micro-batches in a full step, on all ranks together. An epoch's last step may
  /// leave some slots empty.
  int64_t slots = 1;
  /// The number of ranks among which the step was divided.
  int64_t ranks = 1;
  /// The rank whose share this is.
  int64_t rank = 0;
  /// This rank's micro-batches, by rising slot. There may be none, if there are more ranks than
  /// slots or the step is short.
  std::vector<MicroBatch> micro_batches = {};
  /// The loader's seed.
  uint64_t seed = 0;
  /// For the library's own use; it is not API.
  std::weak_ptr<struct LoaderCore> loader = {};
};

/// One rank's share of an optimizer step. Loader::steps() gives these, and
/// GradientReducer::backward() takes them.
///
/// ```cpp
/// auto loader = samestep::prepare(dataset, samestep::Group(), {.batch_size = 8});
/// const auto step = *loader.steps(/*global_batch_size=*/24).begin();
/// assert(step.slots == 3 && step.micro_batches[2].position == 16);
/// assert(step.batches[2].data.size(0) == 8);
/// ```
template <typename Batch>
struct Step : StepInfo {
  /// The data, with one batch for each element of `micro_batches`.
  std::vector<Batch> batches;
};

}  // namespace samestep
