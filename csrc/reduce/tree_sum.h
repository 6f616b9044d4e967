// Sums weighted tensors over a step's slots and over ranks, in the sequence that tree.h fixes.
#pragma once

#include "distributed/collectives.h"
#include "reduce/tree.h"

namespace samestep {

/// One rank's share of the sum. A leaf is one micro-batch's gradients, given as a flat piece for
/// each parameter. A node keeps its pieces end to end in one buffer.
class TreeSum {
 public:
  /// `lengths` are those of a leaf's pieces. `options` give the device and the dtype of the sum,
  /// which is float32 or float64. `ranks` is the size of the group that finish() will be given.
  TreeSum(const std::vector<int64_t>& lengths, at::TensorOptions options, int64_t ranks);

  /// Starts a sum. Memory from the last one is used again unless someone still holds its result.
  void begin(int64_t slots);

  /// Adds weight x pieces as the leaf `slot`. An undefined piece, or an empty list, adds nothing.
  /// It must be called for each of this rank's slots, from the lowest up.
  void add(int64_t slot, const std::vector<at::Tensor>& pieces, double weight);

  /// Collective. Returns the pieces of the whole sum divided by `divisor`, which are equal on all
  /// ranks. `filled[slot]` tells whether any rank has added pieces there; at least one must have.
  std::vector<at::Tensor> finish(const Group& group, const std::vector<bool>& filled,
                                 double divisor);

  /// The bytes that this rank sent in the last finish().
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// A buffer for one node, from the pool if one is free. Only its padding is initialized.
  at::Tensor take_buffer();
  /// Collective. Sends each rank its slice of this rank's nodes, and receives this rank's slice of
  /// theirs. Returns that slice of the root.
  at::Tensor sum_own_slice(const Group& group, const std::vector<bool>& filled);

  /// Where each piece starts in a buffer, and then where the last one ends.
  std::vector<int64_t> offsets_{0};
  at::TensorOptions options_;
  /// The elements that each rank sums. A buffer is padded to `ranks_` slices of this length.
  int64_t slice_;
  int64_t ranks_;
  /// This rank's nodes. One whose slots are all empty holds an undefined tensor.
  Tree<at::Tensor> tree_{1};
  /// The buffers that can be used again. One is free when no other tensor shares its storage.
  std::vector<at::Tensor> pool_;
  int64_t bytes_sent_ = 0;
};

}  // namespace samestep
