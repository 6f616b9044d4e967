// Checks the parts of the GPU set-up that must be right before CUDA or NCCL starts. A guard that
// comes later cannot correct them, so it lists them as findings.
#pragma once

#include <samestep/determinism/guard.h>

namespace samestep {

/// What a guard finds when it starts.
struct GpuSetup {
  /// The value of CUBLAS_WORKSPACE_CONFIG, if it is set.
  std::optional<std::string> cublas_workspace;
  bool cuda_started = false;
  /// Whether a NCCL group was made while deterministic mode was off.
  bool early_nccl_group = false;
};

/// The value that a guard gives CUBLAS_WORKSPACE_CONFIG.
inline constexpr const char* kCublasWorkspace = ":4096:8";

/// Whether `value` is one of the two with which cuBLAS is deterministic.
inline bool is_deterministic_workspace(const std::optional<std::string>& value) {
  return value == kCublasWorkspace || value == ":16:8";
}

/// Returns a finding for each problem in `setup`. An unset workspace is none before CUDA starts,
/// because the guard can still set it.
inline std::vector<Finding> check_gpu_setup(const GpuSetup& setup) {
  std::vector<Finding> findings;
  if (!is_deterministic_workspace(setup.cublas_workspace) &&
      (setup.cuda_started || setup.cublas_workspace)) {
    const std::string state = setup.cublas_workspace
                                  ? "is " + *setup.cublas_workspace + ", not :4096:8 or :16:8"
                                  : "is missing";
    findings.push_back(
        {.op = "CUBLAS_WORKSPACE_CONFIG",
         .reason = state + (setup.cuda_started ? ", and CUDA has started: it is too late to set it"
                                               : "; the guard has replaced it"),
         .count = 1,
         .advice = "Export CUBLAS_WORKSPACE_CONFIG=:4096:8, or leave it unset and "
                   "make the guard before anything uses CUDA."});
  }
  if (setup.early_nccl_group) {
    findings.push_back({.op = "NCCL",
                        .reason = "a group was made before the guard, so it may sum in the switch "
                                  "(NVLS), in no fixed sequence",
                        .count = 1,
                        .advice = "Make the guard before the process group."});
  }
  return findings;
}

/// Call this when a NCCL group is made. If deterministic mode is off at that moment, every later
/// guard lists the group as a finding.
void note_nccl_group();

}  // namespace samestep
