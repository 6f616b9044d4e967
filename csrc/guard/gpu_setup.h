// The GPU set-up that a guard cannot put right after the fact.
#pragma once

#include <samestep/determinism/guard.h>

namespace samestep {

struct GpuSetup {
  std::optional<std::string> cublas_workspace;
  bool cuda_started = false;
  bool early_nccl_group = false;
};

inline constexpr const char* kCublasWorkspace = ":4096:8";

inline bool is_deterministic_workspace(const std::optional<std::string>& value) {
  return value == kCublasWorkspace || value == ":16:8";
}

/// An unset workspace is no finding before CUDA starts: the guard sets it.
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

/// Tells later guards that a NCCL group exists. It counts if deterministic mode is off now.
void note_nccl_group();

}  // namespace samestep
