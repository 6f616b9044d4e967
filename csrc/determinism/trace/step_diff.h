// Compares one rank's step in two runs.
#pragma once

#include <optional>

#include "determinism/trace/trace_reader.h"

namespace samestep {

/// What can differ between two runs. Up to Final, they go from the likeliest origin to the mere
/// effect, and of a step's differences the one listed first is reported. explain() in run_diff.cpp
/// has a row for each, in this sequence.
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
  Buffers,
  Final,
  Settings,
  Length,
};

/// One way in which the runs differ.
struct Difference {
  Cause cause = Cause::Weights;
  /// A clause for the verdict, such as "the batch differs".
  std::string what;
  /// The op's line, if an op is to blame.
  Record op = {};
};

/// What compare_steps() finds.
struct StepComparison {
  /// The difference that is the likeliest origin, or nothing if the steps agree.
  std::optional<Difference> difference;
  /// The names of the generators whose digests differ after this step. That alone is no
  /// `difference`, since their draws may not have affected the results.
  std::vector<std::string> generators;
};

/// Compares two steps. With `results_only`, it looks only at gradients, weights and buffers.
/// Nothing else can be expected to match between runs on different numbers of ranks, or in the
/// first step after one of the runs has resumed.
StepComparison compare_steps(const TracedStep& a, const TracedStep& b, bool results_only);

/// Lists the settings that both records have with different values, or returns nothing.
std::optional<Difference> compare_settings(const Record& a, const Record& b);

}  // namespace samestep
