// Watches the outermost ops of the calling thread and of backward passes.
#pragma once

namespace samestep {

/// Starts, changes or stops the watch. Calls must not overlap.
void observe_ops(bool record, bool detect_steps);

/// Returns the user's Python file and line, as text that stays valid, or null.
using Locator = const char* (*)();
void set_locator(Locator locator);

}  // namespace samestep
