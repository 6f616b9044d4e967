// Compares one rank's step in two runs.
#pragma once

#include <samestep/determinism/trace_diff.h>

#include <optional>

#include "trace/trace_reader.h"

namespace samestep {

/// From the likeliest origin to the mere effect: of a step's differences, the first is reported.
enum class Cause : uint8_t {
  InitialWeights,
  Batch,
  Op,
  Generator,
  OpInputs,
  OpSequence,
  Reduction,
  Value,
  Gradients,
  Weights,
  Settings,
  Length,
};

struct Difference {
  Cause cause = Cause::Weights;
  std::string what;
  /// The op's line, if an op is to blame.
  Record op = {};
};

struct StepComparison {
  std::optional<Difference> difference;
  /// The generators that moved in this step, and to different states.
  std::vector<std::string> generators;
};

/// With `results_only`, just gradients and weights are compared: all that runs on different numbers
/// of ranks share, or a run and its resumption in the first step.
StepComparison compare_steps(const TracedStep& a, const TracedStep& b, bool results_only);

std::optional<Difference> compare_settings(const Record& a, const Record& b);

}  // namespace samestep
