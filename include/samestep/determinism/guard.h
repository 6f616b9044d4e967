#pragma once

#include <samestep/export.h>

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace samestep {

enum class GuardMode : uint8_t {
  /// A nondeterministic kernel throws.
  Error,
  /// It runs and is listed. Equal bits are not promised.
  Warn,
};

struct GuardOptions {
  GuardMode mode = GuardMode::Error;
  /// Pins the intra-op thread count, which changes CPU results.
  std::optional<int64_t> threads = std::nullopt;
  /// Ops that neither throw nor are listed: "aten::put_", "put_", or the kernel in torch's error.
  std::vector<std::string> allow = {};
  /// Also lists the ops that would be nondeterministic on CUDA. Those never throw.
  bool audit = false;
};

struct Finding {
  std::string op;
  std::string reason;
  int64_t count = 0;
  std::string advice;
};

/// Turns on deterministic algorithms and cuDNN determinism, turns cuDNN benchmarking off, and sets
/// CUBLAS_WORKSPACE_CONFIG. Make it before CUDA starts and before any NCCL group.
///
/// The switches are the process's. Guards may nest or overlap across threads: the newest decides
/// mode and exemptions, all collect findings, and the last to end restores the switches.
class SAMESTEP_API DeterministicGuard {
 public:
  explicit DeterministicGuard(GuardOptions options = {});
  ~DeterministicGuard();
  DeterministicGuard(const DeterministicGuard&) = delete;
  DeterministicGuard& operator=(const DeterministicGuard&) = delete;

  /// Each offending op once, from any thread, in the sequence first seen.
  std::vector<Finding> findings() const;

 private:
  std::shared_ptr<struct GuardState> state_;
};

/// The findings as a table.
SAMESTEP_API std::ostream& operator<<(std::ostream& out, const DeterministicGuard& guard);

}  // namespace samestep
