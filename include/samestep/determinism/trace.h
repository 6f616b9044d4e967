// Traces hold digests, op names, shapes and settings, never sample contents.
#pragma once

#include <ATen/core/TensorBase.h>
#include <samestep/export.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace samestep {

enum class TraceLevel : uint8_t {
  /// Batches, recorded values, gradients, weights and the generators' states.
  Step,
  /// Also the inputs and outputs of each outermost op.
  Op,
};

/// Writes this rank's trace into `folder` while it lives; a resumed run may add to the same folder.
/// It follows the thread that made it, and autograd's. A step ends when an optimizer has updated
/// the parameters that the forward pass used.
class SAMESTEP_API Trace {
 public:
  explicit Trace(const std::filesystem::path& folder, TraceLevel level = TraceLevel::Step);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  void record(std::string_view name, const at::TensorBase& value);
  void record(std::string_view name, double value);

 private:
  std::shared_ptr<class TraceFile> file_;
};

}  // namespace samestep
