// Sums the gradients of an interleaved step, of which each rank keeps only its own shard.
//
// The ranks form a grid with a row for each replica, and each row divides the parameters among its
// ranks. In a round the ranks have consecutive slots. So when each sends every other of its row
// that one's shard of its gradient, a rank gets its shard of consecutive leaves, and adds them
// along the tree. With several rows, each column then does the same with the nodes that its ranks
// have made. FSDP has one row, HSDP has several, and a parameter that is not sharded has one for
// each rank.
#pragma once

#include <span>

#include "distributed/collectives.h"
#include "train/reduce/tree_sum.h"

namespace samestep {

/// Describes a trainable parameter that is cut along one dimension, as at::chunk() cuts.
struct ShardedParameter {
  /// This rank's shard. Only its dtype, shape and strides are used.
  at::Tensor own;
  /// The dimension, and the parameter's size along it.
  int64_t dim = 0;
  int64_t size = 0;
  /// Where its gradients are computed.
  at::Device device = at::kCPU;
};

/// What all ranks know about a round as they exchange its gradients.
struct Round {
  int64_t number = 0;
  /// By rank. That of a rank without a leaf in this round is 0.
  std::vector<Weight> weights = {};
  /// Whether each rank has a leaf. A weight on a GPU does not tell that.
  std::vector<uint8_t> leaves = {};
};

/// One rank's part of the sum for a few parameters, which share a device and a dtype of the sum.
class ShardSum {
 public:
  /// `ways` is the number of ranks in a row, which must divide that of the group.
  ShardSum(std::span<const ShardedParameter> parameters, int64_t ways);

  size_t parameters() const { return members_.size(); }

  /// Starts a step of so many slots.
  void begin(int64_t slots);
  /// Collective. Adds a round, and returns the bytes that this rank has sent. RoundSums must rise,
  /// and one that is left out adds nothing. `gradients` are whole, and may be undefined. They
  /// travel within a row in the dtype `narrow`, if that is given, so it must hold them exactly.
  int64_t add(const Group& group, const Round& round, std::span<const at::Tensor> gradients,
              std::optional<at::ScalarType> narrow);
  /// Collective. Appends this rank's shard of each parameter's sum over `divisor` to `means`, or an
  /// undefined tensor if no round was added. Returns the bytes that this rank has sent.
  int64_t finish(const Group& group, const at::Tensor& divisor, std::vector<at::Tensor>& means);

 private:
  /// A parameter, seen as a matrix whose rows are dealt to the ranks `chunk` at a time.
  struct Member {
    /// A meta tensor like the shard.
    at::Tensor form;
    int64_t dim = 0;
    int64_t rows = 1;
    int64_t chunk = 1;
    int64_t columns = 0;
    /// Where its chunk starts in a flat shard. Short chunks are padded, so that is alike on all
    /// ranks.
    int64_t offset = 0;
  };

  static std::vector<Member> members_of(std::span<const ShardedParameter> parameters, int64_t ways);
  /// A matrix with the flat shard for each rank of the row.
  at::Tensor pack(std::span<const at::Tensor> gradients, at::ScalarType dtype) const;
  /// The slots that the row `replica` has in a round.
  SlotRange slots_in(const Group& group, int64_t round, int64_t replica) const;

  int64_t ways_;
  std::vector<Member> members_;
  /// The sum within the row: of the whole step if there is one row, and else of a round.
  TreeSum within_;
  /// With several rows, the sum of this rank's slice of its shard.
  NodeSum across_{1};
  int64_t slots_ = 1;
  bool added_ = false;
};

}  // namespace samestep
