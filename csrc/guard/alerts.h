// The table of ops for which torch has no deterministic CUDA kernel. torch "alerts" on such an op
// in deterministic mode: it throws or warns. The guard takes its advice from this table, and an
// audit uses it to find these ops on a CPU.
#pragma once

#include <ATen/core/ivalue.h>

#include <string_view>
#include <vector>

namespace samestep {

/// Stands for the last torch release of an alert that no release has removed.
inline constexpr int kAlways = 9999;

/// One row of the table.
struct Alert {
  /// The dispatcher's name for the op, without an overload.
  std::string_view op;
  /// The names under which torch.use_deterministic_algorithms documents the op. A test compares
  /// them with torch's list, to notice when this table is out of date.
  std::string_view documented;
  /// What the user can do in place of the op.
  std::string_view advice;
  /// The last torch release with this alert, as 100 x major + minor.
  int until = kAlways;
  /// Tells whether a call with these arguments alerts. It is null if every call does.
  bool (*applies)(c10::ArrayRef<const c10::IValue> arguments) = nullptr;
};

/// The rows that hold for the torch of this build.
const std::vector<Alert>& alerts();

/// The row for `op`, or null if it has none.
const Alert* find_alert(std::string_view op);

}  // namespace samestep
