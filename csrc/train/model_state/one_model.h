// Checks that the ranks hold one model. There is no end to the ways in which they can drift apart,
// from a rate that follows one rank's metric to a draw between steps, but all show in the weights.
#pragma once

#include "train/model_state/model_state.h"

namespace samestep {

/// A few elements of each parameter, as a step begins. They are always the same ones.
class WeightSample {
 public:
  WeightSample() = default;
  explicit WeightSample(const ModelTensors& model);

  /// The elements, as a float64 vector for each device and dtype.
  const std::vector<at::Tensor>& values() const { return values_; }
  /// A digest for each parameter. `on_host` begins with copies of values() on the CPU, which the
  /// caller makes together with whatever else it must wait for.
  std::vector<uint32_t> digests(const std::vector<at::Tensor>& on_host) const;
  /// Takes all ranks' digests, and returns a refusal that names a parameter if they differ.
  std::optional<std::string> compare(const std::vector<std::vector<uint32_t>>& ranks) const;

 private:
  std::vector<at::Tensor> values_;
  /// For each of those, the name of each parameter in it and the number of its elements.
  std::vector<std::vector<std::pair<std::string, int64_t>>> parts_;
};

/// Collective. Compares whole tensors by their names, for a save. Returns a warning on all ranks if
/// one differs. A tensor that some rank has not passed is left out.
std::optional<std::string> compare_models(const Group& group,
                                          const std::map<std::string, at::Tensor>& tensors);

}  // namespace samestep
