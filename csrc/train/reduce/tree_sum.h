// Sums weighted tensors over this rank's slots, in the sequence that tree.h fixes.
#pragma once

#include <ATen/core/Tensor.h>

#include "train/reduce/tree.h"

namespace samestep {

/// A micro-batch's weight. One that was computed on a GPU stays there until the step ends, because
/// reading it would make the host wait for the device.
struct Weight {
  double value = 1;
  /// If it is defined, this float64 scalar stands in for `value`.
  at::Tensor on_device = {};

  /// The weight as a vector of one element with these options, and if it is `on_device` also
  /// whether it is not above 0. They are made once, for all buckets and all copies of this object.
  using Factor = std::pair<at::Tensor, at::Tensor>;
  Factor factor(const at::TensorOptions& options) const;
  std::shared_ptr<std::vector<Factor>> factors = std::make_shared<std::vector<Factor>>();

  /// Whether the micro-batch adds to the sums, or may turn out to.
  bool counts() const { return on_device.defined() || value > 0; }
};

/// One rank's share of the sum of a few parameters' gradients. A leaf is one micro-batch's, and has
/// a piece for each parameter: a tensor without gaps, which is read as it lies in memory. A node
/// keeps its pieces in one buffer, each aligned as a tensor of its own would be.
///
/// On the CPU, each piece is at once added into the node that will hold it. On a GPU the pieces
/// wait until the leaf has all, since a few kernels then do for all of them. After n slots that
/// start at a multiple of a power of two, there is one node for each set bit of n. A GPU that is
/// short of memory holds only the newest two, and the others wait in pinned memory on the host.
class TreeSum {
 public:
  /// `lengths` are those of a leaf's pieces. `options` give the device and the dtype of the sum,
  /// which is float32 or float64.
  TreeSum(const std::vector<int64_t>& lengths, at::TensorOptions options);

  /// Starts the sum of the range `own` of a tree over `slots` slots. Memory from the last sum is
  /// used again unless someone still holds its result. `copy_bytes` is the size of one node of
  /// this and of all other sums that take the same leaves.
  void begin(int64_t slots, SlotRange own, int64_t copy_bytes);

  /// Starts the leaf `slot`. Slots must rise, and one that is left out adds nothing.
  void open(int64_t slot, Weight weight);
  /// Adds the leaf's piece number `index`. An undefined piece adds nothing, and one of a
  /// narrower dtype is converted. If nobody else has the
  /// piece's memory, it may be overwritten. Returns true once the leaf has all its pieces, and is
  /// thereby closed.
  bool add(size_t index, at::Tensor piece);

  /// Ends the sum, and returns this rank's nodes from left to right. One whose slots are all empty
  /// is undefined, and an old one may be on the host.
  std::vector<at::Tensor> take_nodes();
  /// Such a node as a tensor on the sum's device.
  at::Tensor resident(const at::Tensor& node);
  /// An uninitialized buffer of a node's size.
  at::Tensor take_buffer();
  /// The part of a node that holds the piece `index`.
  at::Tensor piece_of(const at::Tensor& node, size_t index) const {
    return node.narrow(0, offsets_[index], lengths_[index]);
  }

  int64_t length_of(size_t index) const { return lengths_[index]; }
  int64_t length() const { return offsets_.back() + lengths_.back(); }
  int64_t bytes() const { return length() * static_cast<int64_t>(options_.dtype().itemsize()); }
  const at::TensorOptions& options() const { return options_; }

 private:
  /// Whether a leaf is a single piece that is large enough to serve as a node's buffer.
  bool may_adopt() const;
  /// Takes the nodes that the next leaf is joined with out of the tree.
  void take_siblings();
  /// Adds an empty leaf for each slot before `slot`, since the tree needs every slot.
  void skip_to(int64_t slot);

  /// Joins the open leaf with its siblings, unless that is done, and puts the sum into the tree.
  void close();
  /// The open leaf on a GPU, times its weight. It is undefined if all pieces are.
  at::Tensor weighted_leaf();
  /// Moves old nodes to the host, unless the GPU has room for another beside them.
  void make_room();

  /// Where each piece starts in a buffer, and its length.
  std::vector<int64_t> offsets_;
  std::vector<int64_t> lengths_;
  int64_t copy_bytes_ = 0;
  at::TensorOptions options_;
  /// This rank's nodes. One whose slots are all empty holds an undefined tensor.
  Tree<at::Tensor> tree_{1};
  /// This rank's slots that have not been opened yet.
  SlotRange left_;
  /// The open leaf: its weight, the pieces that it still lacks, the nodes that it is joined with
  /// from right to left, and the range and the buffer of their sum.
  Weight weight_;
  size_t missing_ = 0;
  std::vector<at::Tensor> siblings_;
  SlotRange range_;
  at::Tensor sum_;
  /// On a GPU, the pieces that have come.
  std::vector<at::Tensor> pieces_;
  /// Empty, with room for the result of take_nodes().
  std::vector<at::Tensor> nodes_;
  /// The buffers that can be used again. One is free when no other tensor shares its storage.
  std::vector<at::Tensor> pool_;
};

/// Adds `right` into `left`, and returns that. An undefined tensor stands for slots that are empty.
at::Tensor add_nodes(const at::Tensor& left, const at::Tensor& right);

/// Completes the tree from nodes that come from left to right. Slots that no node covers are empty.
class NodeSum {
 public:
  /// `first` is the first slot that it will be given.
  explicit NodeSum(int64_t slots, int64_t first = 0) : tree_(slots), slots_(slots), next_(first) {}

  /// The node may be overwritten.
  void add(SlotRange range, at::Tensor node);
  /// Ends the sum. The root is undefined if all slots were empty.
  at::Tensor take_root();
  /// Ends the sum of a part of the tree, and returns its nodes from left to right.
  std::vector<at::Tensor> take_nodes();

 private:
  void skip_to(int64_t slot);

  Tree<at::Tensor> tree_;
  int64_t slots_;
  /// The first slot that the tree does not have yet.
  int64_t next_;
};

}  // namespace samestep
