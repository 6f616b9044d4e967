// Watches torch's ops for a trace: those of one thread, and those of backward passes on any thread.
// Only outermost ops are seen. The ops inside them work on uninitialized scratch memory, whose
// digests would differ between equal runs.
#pragma once

#include <ATen/core/Tensor.h>

namespace samestep {

/// Starts, changes or stops the watch. With `record`, each op's digests go to the recorder. With
/// `detect_steps`, each op is shown to detect_update(). With neither, the watch stops. A call that
/// changes the watch makes its own thread the watched one. Calls must not overlap.
void observe_ops(bool record, bool detect_steps);

/// Starts a region that torch.compile has made, whose fused kernels are not seen as ops. The region
/// is recorded as one op called `name`, after any ops inside it. `before` is 0 for a forward
/// region. For a backward region it is what this returned for the forward one, since that decides
/// what was saved. Returns a digest of the inputs, or 0 if ops are not being recorded.
uint64_t enter_region(const std::string& name, const std::string& source,
                      const std::vector<at::Tensor>& inputs, uint64_t before);
/// Ends this thread's region, if it is in one.
void leave_region(const std::vector<at::Tensor>& outputs);

/// A function that returns the user's current Python file and line, or null. The text must stay
/// valid, since it is kept for the backward pass.
using Locator = const char* (*)();
/// Sets the function that gives each recorded op its source line. With null, ops have none.
void set_locator(Locator locator);

}  // namespace samestep
