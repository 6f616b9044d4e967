// The table of ops for which torch has no deterministic CUDA kernel. torch "alerts" on such an op
// in deterministic mode: it throws or warns. The guard takes its advice from this table, and an
// audit uses it to find these ops on a CPU.
#pragma once

#include <torch/version.h>

#include <string_view>
#include <unordered_map>

#include "determinism/kernels/stand_ins/stand_in.h"

namespace samestep {

/// Stands for the last torch release of an alert that no release has removed.
inline constexpr int kAlways = 9999;
/// The release of this build.
inline constexpr int kTorch = (TORCH_VERSION_MAJOR * 100) + TORCH_VERSION_MINOR;

/// One row of the table. Releases of torch are written as 100 x major + minor.
struct Alert {
  /// The dispatcher's name for the op, without an overload.
  std::string_view op;
  /// A part of the names of the functions in torch's libraries that alert for the op. A test
  /// compares these with the installed libraries, to notice when this table is out of date.
  std::string_view site;
  /// What the user can do in place of the op.
  std::string_view advice;
  /// Tells whether a call with these arguments is nondeterministic. It is null if every call is.
  bool (*applies)(Arguments arguments) = nullptr;
  /// The last release in which the kernel is nondeterministic.
  int until = kAlways;
  /// The last release in which it is so without alerting. The guard then alerts in its place.
  int silent_until = 0;
  /// The first release whose torch.nn.functional avoids the op on CUDA in deterministic mode.
  int python_avoids_from = kAlways + 1;

  bool concerns(Arguments arguments) const { return applies == nullptr || applies(arguments); }
  bool silent() const { return kTorch <= silent_until; }
  bool python_avoids() const { return kTorch >= python_avoids_from; }
};

/// The rows that hold for the torch of this build, by their ops.
using Alerts = std::unordered_map<std::string_view, Alert>;
const Alerts& alerts();

/// The row for `op`, or null if it has none.
const Alert* find_alert(std::string_view op);

}  // namespace samestep
