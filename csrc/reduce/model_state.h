// Keeps a model equal on all ranks, above all the buffers that a forward pass writes, such as batch
// norm's statistics. Each micro-batch starts from the step's initial buffers, and the step keeps
// those of micro-batch 0. So it does not matter which rank takes which micro-batches.
#pragma once

#include "distributed/collectives.h"

namespace samestep {

/// The tensors without undefined ones, and with tied ones listed once.
std::vector<at::Tensor> distinct(const std::vector<at::Tensor>& tensors);

/// A digest of the tensors' dtypes and shapes, by which ranks check that they hold one model.
uint64_t shapes_digest(const std::vector<at::Tensor>& tensors);

/// Collective. Gives every rank the values that rank 0 has in the parameters and buffers. Throws
/// std::invalid_argument on all ranks if their dtypes or shapes differ.
void adopt_rank_0(const Group& group, std::vector<at::Tensor> parameters,
                  const std::vector<at::Tensor>& buffers);

/// A model's buffers during one step.
class StepBuffers {
 public:
  /// Remembers the buffers' present values as the initial ones.
  explicit StepBuffers(const std::vector<at::Tensor>& buffers = {});

  /// Copies of the buffers as they were at the start of the step.
  const std::vector<at::Tensor>& initial() const { return initial_; }
  /// Puts the initial values back.
  void reset() const;
  /// Remembers the present values as those that the step keeps.
  void keep();
  /// The shapes of the kept values, so that other ranks can resize their buffers to receive them.
  /// For each buffer it lists the number of dimensions and then the sizes. It is empty if no
  /// shape has changed.
  std::vector<int64_t> kept_shapes() const;
  /// Collective. Gives every rank what rank 0 kept. `shapes` is rank 0's kept_shapes().
  void share(const Group& group, const std::vector<int64_t>& shapes) const;

 private:
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> initial_;
  std::vector<at::Tensor> kept_;
};

}  // namespace samestep
