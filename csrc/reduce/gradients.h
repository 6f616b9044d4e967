// Takes each micro-batch's gradients from the parameters into the tree, and puts the mean back.
#pragma once

#include "reduce/tree_sum.h"

namespace samestep {

/// The kind of gradient that a parameter has received. Where micro-batches differ, the later kind
/// in this list wins. A parameter that none has reached keeps no gradient, so optimizers skip it.
enum class Reach : uint8_t { None, Sparse, Dense };

/// The sum of one step's gradients. A step is begin(), an add() for each micro-batch that counts,
/// and then finish().
class Gradients {
 public:
  /// Starts a step of `slots` micro-batches. `parameters` are the distinct trainable ones. While
  /// they keep their shapes and devices, the memory of the last step is used again.
  void begin(const Group& group, int64_t slots, std::vector<at::Tensor> parameters);
  /// Adds weight x the parameters' present gradients as the tree's leaf `slot`. The slots must be
  /// this rank's and must rise, but some may be left out.
  void add(int64_t slot, double weight);
  /// Collective. Sets each gradient to the sum over all ranks, divided by `total_weight`.
  /// `filled` tells for each slot whether any rank has added it, and `reached` is the maximum of
  /// all ranks' reached().
  void finish(const Group& group, const std::vector<bool>& filled,
              const std::vector<Reach>& reached, double total_weight);
  /// Removes the parameters' gradients.
  void clear() const;
  /// Lets go of the parameters, so that they are not kept alive between steps.
  void release() { parameters_.clear(); }

  /// For each parameter, what this rank's micro-batches gave it.
  const std::vector<Reach>& reached() const { return reached_; }
  /// A digest of the parameters' dtypes, shapes and strides.
  uint64_t shapes() const { return shapes_; }
  /// Whether any parameter is summed in float64.
  bool any_wide() const;
  /// The gradient bytes that this rank sent in the last finish().
  int64_t bytes_sent() const;

 private:
  /// The parameters that are summed on one device and in one dtype.
  struct Bucket {
    at::TensorOptions options;
    /// Indices into `parameters_`.
    std::vector<size_t> members;
    TreeSum sum;
  };

  /// Sorts the parameters into buckets, unless those of the last step still fit them.
  void make_buckets(int64_t ranks);
  /// Adds an empty leaf for each slot before `slot` that was left out, as the tree
  /// needs every slot.
  void skip_to(int64_t slot);
  void pin_heap();

  std::vector<at::Tensor> parameters_;
  std::vector<Bucket> buckets_;
  std::vector<Reach> reached_;
  uint64_t shapes_ = 0;
  /// This rank's slots that have not been added yet.
  SlotRange left_;
  /// A gradient that is kept only for its memory; see pin_heap().
  at::Tensor heap_pin_;
};

}  // namespace samestep
