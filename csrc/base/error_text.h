// The text of an exception, for use inside another message.
#pragma once

#include <c10/util/Exception.h>

namespace samestep {

/// Returns what(), less the C++ stack that torch appends to its own errors. The text is valid for
/// as long as `error` is.
inline const char* error_text(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace samestep
