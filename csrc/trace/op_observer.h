// Watches torch's ops for a trace: those of one thread, and those of backward passes on any thread.
// Only outermost ops are seen. The ops inside them work on uninitialized scratch memory, whose
// digests would differ between equal runs.
#pragma once

namespace samestep {

/// Starts, changes or stops the watch. With `record`, each op's digests go to the recorder. With
/// `detect_steps`, each op is shown to detect_update(). With neither, the watch stops. A call that
/// changes the watch makes its own thread the watched one. Calls must not overlap.
void observe_ops(bool record, bool detect_steps);

/// A function that returns the user's current Python file and line, or null. The text must stay
/// valid, since it is kept for the backward pass.
using Locator = const char* (*)();
/// Sets the function that gives each recorded op its source line. With null, ops have none.
void set_locator(Locator locator);

}  // namespace samestep
