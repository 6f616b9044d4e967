// Sums weighted tensors over a step's slots and over ranks, in the sequence that tree.h fixes.
#pragma once

#include "distributed/collectives.h"
#include "reduce/tree.h"

namespace samestep {

class TreeSum {
 public:
  /// A leaf is a list of flat pieces of these lengths. `options` are float32 or float64.
  TreeSum(const std::vector<int64_t>& lengths, at::TensorOptions options, int64_t ranks);

  /// Starts a sum. Memory from the last one is used again unless someone still holds its result.
  void begin(int64_t slots);

  /// Adds weight x pieces. An undefined piece, or no pieces at all, adds nothing. Call it for each
  /// of this rank's slots, in order.
  void add(int64_t slot, const std::vector<at::Tensor>& pieces, double weight);

  /// Collective. `filled[slot]` tells whether any rank added pieces there. Returns the pieces of
  /// the sum / divisor, equal on all ranks.
  std::vector<at::Tensor> finish(const Group& group, const std::vector<bool>& filled,
                                 double divisor);

  /// In the last finish().
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  at::Tensor take_buffer();
  /// Trades slices of this rank's nodes for the others' nodes, and sums this rank's slice.
  at::Tensor sum_own_slice(const Group& group, const std::vector<bool>& filled);

  std::vector<int64_t> offsets_{0};
  at::TensorOptions options_;
  int64_t slice_;
  int64_t ranks_;
  Tree<at::Tensor> tree_{1};
  /// Every buffer made. One is free when this is its only holder.
  std::vector<at::Tensor> pool_;
  int64_t bytes_sent_ = 0;
};

}  // namespace samestep
