// Decides whose kernels compute on the CPU, and remembers the ops that were left to torch.
//
// Each op is of one of three kinds. An exact op only moves data or rounds once, so torch's kernel
// gives the same bits everywhere. For a portable op we have a kernel that does. Any other op is
// native: torch's kernel runs, on one thread, and its bits may depend on the CPU.
#pragma once

#include <torch/library.h>

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "base/lifetime.h"

namespace samestep {

enum class Kernels : uint8_t {
  /// torch's, as if samestep were not there.
  Torch,
  Portable,
  /// As Portable, but a native op throws.
  OnlyPortable,
  /// Those of a loader's fetch. A native op is noted in either, and never throws.
  TorchInFetch,
  PortableInFetch,
};

/// What the guards have chosen for all threads.
inline std::atomic<Kernels> guarded_kernels = Kernels::Torch;

/// Gives the calling thread a choice of its own, or takes that away, and returns the one before.
std::optional<Kernels> set_own_kernels(std::optional<Kernels> kernels);

/// The calling thread's own choice, or else the guards'.
Kernels kernels_in_force();

inline bool is_portable(Kernels kernels) {
  return kernels != Kernels::Torch && kernels != Kernels::TorchInFetch;
}

inline Kernels fetch_kernels(bool portable) {
  return portable ? Kernels::PortableInFetch : Kernels::TorchInFetch;
}

/// Does set_own_kernels() for as long as it lives.
class OwnKernels : NotCopyable {
 public:
  explicit OwnKernels(Kernels kernels) : before_(set_own_kernels(kernels)) {}
  ~OwnKernels() { set_own_kernels(before_); }

 private:
  std::optional<Kernels> before_;
};

/// Puts a kernel that follows the choice in front of each of torch's that is not exact, for good.
/// A later call does that for the ops of libraries that have been loaded since, and otherwise
/// costs nothing. The dispatcher does not allow for an op that runs while its kernel changes, so
/// call it before starting threads that run ops.
void install_portable_kernels();

/// Keeps LSTMs away from oneDNN until the result is destroyed. That takes a kernel in the place of
/// autograd's, which should not stay when no guard needs it.
torch::Library override_lstm();

/// Records that a native op has run, and throws c10::Error if `kernels` allows none. One in a fetch
/// is also seen by the process that this one was forked from, which is how workers report theirs.
void report_native_op(std::string_view op, Kernels kernels);

/// Returns a moment that is later than all notes so far.
int64_t native_ops_clock();

/// The sorted names of the native ops that have run since that moment, or ever.
std::vector<std::string> native_ops(int64_t since = 0);

}  // namespace samestep
