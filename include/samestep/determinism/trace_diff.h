// Finds the first place where two traces part.
#pragma once

#include <samestep/export.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace samestep {

/// The values are the command line's exit statuses.
enum class Outcome : uint8_t { Equal = 0, Different = 1, NoVerdict = 2 };

/// All text is safe to print. Fields that do not apply are empty, or -1.
struct Verdict {
  Outcome outcome = Outcome::NoVerdict;
  /// "settings", "initial_weights", "batch", "generator", "op", "op_inputs", "op_sequence",
  /// "reduction", "value", "gradients", "weights" or "length".
  std::string cause = {};
  std::string summary = {};
  std::vector<std::string> advice = {};
  /// Counted from 0, in the trace that starts first.
  int64_t step = -1;
  int64_t rank = -1;
  int64_t steps_compared = 0;
  std::string op = {};
  std::string shapes = {};
  /// "forward" or "backward".
  std::string phase = {};
  /// The Python file and line.
  std::string source = {};
};

/// Lines the traces up by step, so one may be of a resumed run. With `rerun`, both must start at
/// the same position and be equally long. A damaged trace gives no verdict; it does not throw.
SAMESTEP_API Verdict compare_traces(const std::filesystem::path& a, const std::filesystem::path& b,
                                    bool rerun = false);

}  // namespace samestep
