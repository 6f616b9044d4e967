// The message with which the ranks end a step.
#pragma once

#include "base/message.h"
#include "train/reduce/gradients.h"

namespace samestep {

/// What each rank tells the others at the end of a step.
struct StepReport {
  /// Scores::report() and StepState::report().
  std::string scores;
  std::string state;
  std::vector<Reach> reached;
  std::vector<size_t> arrivals;
  /// The slots of the rank's micro-batches.
  std::vector<int64_t> slots;
  /// The GPU model or the instruction set that the rank computes with, in its first step only.
  std::string hardware;
  /// The rank's parts of the digest of the gradients, if the step has one.
  std::vector<uint64_t> digests;
  /// WeightSample::digests(), BufferWrites::report(), and why the rank refuses the step, if it
  /// does.
  std::vector<uint32_t> weights;
  std::string writes;
  std::string refusal;

  std::string encode() const {
    Message message;
    message.put(scores).put(state).put(reached).put(arrivals).put(slots).put(hardware).put(digests);
    return message.put(weights).put(writes).put(refusal).bytes;
  }

  static StepReport decode(std::string bytes) {
    Message message{.bytes = std::move(bytes)};
    return {.scores = message.take(),
            .state = message.take(),
            .reached = message.take<std::vector<Reach>>(),
            .arrivals = message.take<std::vector<size_t>>(),
            .slots = message.take<std::vector<int64_t>>(),
            .hardware = message.take(),
            .digests = message.take<std::vector<uint64_t>>(),
            .weights = message.take<std::vector<uint32_t>>(),
            .writes = message.take(),
            .refusal = message.take()};
  }
};

/// One field of all ranks' reports.
template <typename Field>
std::vector<Field> of_each(const std::vector<StepReport>& reports, Field StepReport::* field) {
  std::vector<Field> all(reports.size());
  std::ranges::transform(reports, all.begin(), field);
  return all;
}

}  // namespace samestep
