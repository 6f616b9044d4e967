// The settings that decide a run's bits besides its data and seeds. Traces and checkpoints record
// them, so that a change can be named as the cause of a difference.
#pragma once

#include <atomic>
#include <optional>

#include "base/record.h"

namespace samestep {

/// How the CPU computes.
struct alignas(8) CpuChoice {
  /// False stands for no choice at all.
  bool is_made = false;
  bool portable = false;
  /// The thread count that is pinned, or 0 for the program's own.
  int threads = 0;
};

/// What the live guards have chosen.
inline std::atomic<CpuChoice> guarded_cpu;
/// The choice with which a reducer last trained, or will train next.
inline std::atomic<CpuChoice> trained_cpu;

/// Whether this program's results on the CPU would be the same on any other: it trains with the
/// portable kernels, and no native op has run.
bool runs_on_any_cpu();

/// The CPU's vendor, model and instruction set, by which torch and its libraries pick their
/// kernels.
std::string cpu_name();

/// Gives platform() the full version of the torch that is loaded, which only Python knows. Call it
/// before any other thread uses the library.
void name_torch(const std::string& version);

/// The torch build, whose kernels compute on the CPU, and the GPU model. It has the CPU and the
/// thread count only if the bits depend on them. Once a GPU is in use, it also has gpu_libraries()
/// and says where TF32 is allowed.
Record platform();

/// What a checkpoint records: platform(), and the native ops that have run beside portable ones.
Record saved_platform();

/// Returns a warning for each thing in a saved_platform() that is otherwise now. `gpu_may_come`
/// says that the saved run used a GPU for something else than its weights, which this one may yet
/// do.
std::vector<std::string> changed_platform(const Record& saved, bool gpu_may_come = false);

/// Tells that the run which saved this platform is being resumed. If it had torch's kernels and
/// this program has yet to choose, the warning must wait.
void note_resume(const Record& saved);

/// Tells that the program has chosen, and returns that warning if it has chosen the portable
/// kernels.
std::optional<std::string> late_kernels_warning(bool portable);

/// What decides the bits of a sample that is computed on the CPU: the torch build, and the CPU's
/// instruction set and vendor.
std::string sample_platform();

/// The fields of platform(), and then torch's switches for determinism and precision.
Record settings();

}  // namespace samestep
