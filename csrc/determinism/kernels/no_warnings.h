// Silences torch while kernels are registered.
#pragma once

#include <c10/util/Exception.h>

namespace samestep {

/// While it lives, this thread's warnings are dropped. torch warns when a kernel is overridden,
/// which for us is the purpose.
class NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard handler_{this};
};

}  // namespace samestep
