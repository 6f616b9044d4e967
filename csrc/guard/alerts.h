// The ops for which torch has no deterministic CUDA kernel.
#pragma once

#include <ATen/core/ivalue.h>

#include <string_view>
#include <vector>

namespace samestep {

struct Alert {
  std::string_view op;
  /// The entry in the documentation of torch.use_deterministic_algorithms.
  std::string_view documented;
  std::string_view advice;
  /// The last torch release with this alert, as 100 x major + minor.
  int until = 9999;
  /// Whether a call with these arguments alerts; null if all do.
  bool (*applies)(c10::ArrayRef<const c10::IValue> arguments) = nullptr;
};

/// The rows that hold for the torch of this build.
const std::vector<Alert>& alerts();

/// Null if the op never alerts.
const Alert* find_alert(std::string_view op);

}  // namespace samestep
