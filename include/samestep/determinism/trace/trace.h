// Records a run, so that compare_traces() can find where it parts from another. A trace holds
// digests, op names, shapes and settings, and never the contents of samples.
#pragma once

#include <ATen/core/TensorBase.h>
#include <samestep/base/export.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace samestep {

/// How much a Trace records.
enum class TraceLevel : uint8_t {
  /// Records the batches of prepared loaders, the values given to record(), the gradients, the
  /// weights, the buffers of batch norm and of reducers' models, and the generators.
  Step,
  /// Also records the inputs and outputs of each op that no other op called. This is slower, and
  /// lets a comparison name the op at fault.
  Op,
};

/// Writes this rank's trace while it lives. It follows the ops of the thread that made it and of
/// autograd's threads, so use and destroy it on that thread. A step of the trace ends when an
/// optimizer has updated the parameters that the forward computation used.
///
/// No call is collective: each rank writes a file of its own. A call that adds to the trace throws
/// std::runtime_error if the file cannot be written.
///
/// ```cpp
/// samestep::Trace trace("trace");
/// const torch::Tensor loss = model->forward(torch::rand({8, 6})).square().mean();
/// trace.record("loss", loss);
/// loss.backward();
/// optimizer.step();
/// ```
class SAMESTEP_API Trace {
 public:
  /// Starts a new file in `folder`, and makes the folder if it is missing. All ranks may share the
  /// folder, and a resumed run may add to it. The rank is read from the launcher's environment
  /// variables. Throws std::invalid_argument if those are malformed or the file cannot be created.
  explicit Trace(const std::filesystem::path& folder, TraceLevel level = TraceLevel::Step);

  /// Finishes the file, which gets no end if an exception is on its way. If that fails, it prints
  /// the error to stderr instead of throwing.
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Adds the digest of a tensor to the current step under `name`, in every trace that is open in
  /// this process. The tensor may have any layout and device.
  void record(std::string_view name, const at::TensorBase& value);

  /// Adds the digest of a number in the same way.
  void record(std::string_view name, double value);

 private:
  std::shared_ptr<class TraceFile> file_;
};

}  // namespace samestep
