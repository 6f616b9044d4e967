// What each rank tells the others at the end of a step, before any gradient is sent.
#pragma once

#include "base/message.h"
#include "reduce/gradients.h"

namespace samestep {

/// From all ranks' reports, each rank learns the total weight, the mean loss, and which slots and
/// parameters have a gradient.
struct StepReport {
  /// A micro-batch whose weight is above 0.
  struct Result {
    int64_t slot = 0;
    double weight = 0;
    double loss = 0;
  };

  std::vector<Result> results;
  /// See Gradients::reached().
  std::vector<Reach> reached;
  /// See StepBuffers::kept_shapes().
  std::vector<int64_t> buffer_shapes;

  /// The report as bytes, which decode() reads back on another rank.
  std::string encode() const {
    return Message().put(results).put(reached).put(buffer_shapes).bytes;
  }

  static StepReport decode(std::string bytes) {
    Message message{.bytes = std::move(bytes)};
    return {.results = message.take<std::vector<Result>>(),
            .reached = message.take<std::vector<Reach>>(),
            .buffer_shapes = message.take<std::vector<int64_t>>()};
  }
};

}  // namespace samestep
