// The message with which the ranks end a step.
#pragma once

#include <map>

#include "base/message.h"
#include "reduce/gradients.h"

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
  /// By cause.
  std::map<std::string, std::string> warnings;

  std::string encode() const {
    Message message;
    message.put(scores).put(state).put(reached).put(arrivals).put(slots).put(hardware).put(digests);
    for (const auto& [cause, text] : warnings) {
      message.put(cause).put(text);
    }
    return message.bytes;
  }

  static StepReport decode(std::string bytes) {
    Message message{.bytes = std::move(bytes)};
    StepReport report{.scores = message.take(),
                      .state = message.take(),
                      .reached = message.take<std::vector<Reach>>(),
                      .arrivals = message.take<std::vector<size_t>>(),
                      .slots = message.take<std::vector<int64_t>>(),
                      .hardware = message.take(),
                      .digests = message.take<std::vector<uint64_t>>(),
                      .warnings = {}};
    while (message.taken < message.bytes.size()) {
      const std::string cause = message.take();
      report.warnings[cause] = message.take();
    }
    return report;
  }
};

}  // namespace samestep
