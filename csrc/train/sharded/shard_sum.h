// Sums the gradients of an interleaved step, of which each rank keeps only its own shard.
//
// The ranks form a grid. Each row holds one replica of the model, and divides the parameters among
// its ranks. FSDP has one row, HSDP has several, and for a parameter that is not sharded each rank
// is a row of its own. Here is HSDP on 4 ranks, with 2 ranks in a row:
//
//                 shard 0   shard 1
//     replica 0   rank 0    rank 1
//     replica 1   rank 2    rank 3
//
// In a round, each rank computes one micro-batch, whose gradient is a leaf of the summation tree.
// The ranks have consecutive slots. Each rank cuts its whole gradient into shards, and sends each
// to the rank of its row that owns it. So a rank gets its own shard of consecutive leaves, and adds
// them along the tree. With several rows, the ranks of each column then add up the resulting nodes,
// as peers.h describes.
#pragma once

#include <ATen/ops/div.h>
#include <ATen/ops/empty_strided.h>

#include <span>

#include "distributed/collectives.h"
#include "train/reduce/flat.h"
#include "train/reduce/peers.h"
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
  /// The weight of each rank's micro-batch. It is 0 for a rank without a leaf in this round.
  std::vector<Weight> weights = {};
  /// Whether each rank has a leaf. `weights` cannot tell that, since one on a GPU is not read.
  std::vector<uint8_t> leaves = {};
};

/// One rank's part of the sum for a few parameters, which share a device and a dtype of the sum.
class ShardSum {
 public:
  /// `ways` is the number of ranks in a row, which must divide that of the group.
  ShardSum(std::span<const ShardedParameter> parameters, int64_t ways)
      : ways_(ways),
        members_(members_of(parameters, ways)),
        row_sum_({members_.back().offset + (members_.back().chunk * members_.back().columns)},
                 sum_options(parameters[0].own).device(parameters[0].device)) {}

  size_t parameters() const { return members_.size(); }
  int64_t bytes() const { return row_sum_.bytes(); }

  /// Starts a step of so many slots. `copy_bytes` is the sum of bytes() over all units.
  void begin(int64_t slots, int64_t copy_bytes) {
    slots_ = slots;
    copy_bytes_ = copy_bytes;
    row_sum_.begin(slots, {.end = slots}, copy_bytes);
    column_sum_ = NodeSum(slots);
    added_ = false;
  }

  /// Collective. Adds a round, and returns the bytes that this rank has sent. Rounds must come in
  /// rising sequence, and one that is left out adds nothing. `gradients` has this rank's unsharded
  /// gradient of each parameter, or an undefined tensor. Within a row they travel in the dtype
  /// `narrow`, if that is given, so it must hold them exactly.
  int64_t add(const Group& group, const Round& round, std::span<const at::Tensor> gradients,
              std::optional<at::ScalarType> narrow) {
    const at::ScalarType wide = row_sum_.options().dtype().toScalarType();
    const at::ScalarType dtype = ways_ == 1 ? wide : narrow.value_or(wide);
    const auto has_leaf = [&](int64_t rank) {
      return round.leaves[static_cast<size_t>(rank)] != 0;
    };
    const int64_t first = group.rank() / ways_ * ways_;
    const at::Tensor packed = has_leaf(group.rank()) ? pack(gradients, dtype) : at::Tensor();
    Parcels parcels(group, row_sum_.options().dtype(dtype));
    for (int64_t rank = first; rank < first + ways_; ++rank) {
      if (packed.defined()) {
        parcels.to(rank) = packed[rank - first];
      }
      if (has_leaf(rank) && rank != group.rank()) {
        parcels.from(rank) = at::empty({row_sum_.length()}, row_sum_.options().dtype(dtype));
      }
    }
    int64_t sent = parcels.deliver(group);
    added_ = true;
    if (ways_ < group.size()) {
      row_sum_.begin(slots_, slots_in(group, round.number, first / ways_), copy_bytes_);
    }
    for (int64_t rank = first; rank < first + ways_; ++rank) {
      if (const Weight& weight = round.weights[static_cast<size_t>(rank)];
          has_leaf(rank) && weight.counts()) {
        row_sum_.open((round.number * group.size()) + rank, weight);
        row_sum_.add(0, std::exchange(parcels.from(rank), {}));
      }
    }
    // With several rows, pass this round's nodes along the column.
    if (const Peers column = Peers::column(group, ways_); column.count > 1) {
      const auto ranges = transformed(std::views::iota(int64_t{0}, column.count), [&](int64_t row) {
        return node_ranges(slots_, slots_in(group, round.number, row));
      });
      const auto nodes = transformed(
          row_sum_.take_nodes(), [&](const at::Tensor& node) { return row_sum_.resident(node); });
      const size_t most = std::ranges::max(transformed(ranges, std::ranges::size));
      sent += column.add_slices(column_sum_, ranges, most, nodes, row_sum_.length(),
                                row_sum_.options());
    }
    return sent;
  }

  /// Collective. For each parameter, appends to `means` this rank's shard of the sum, divided by
  /// `divisor`. It appends undefined tensors if no round was added. Returns the bytes that this
  /// rank has sent.
  int64_t finish(const Group& group, const at::Tensor& divisor, std::vector<at::Tensor>& means) {
    if (!added_) {
      means.resize(means.size() + members_.size());
      return 0;
    }
    // The divisor is a tensor on the sum's device, because CUDA divides by a plain number by
    // multiplying with its reciprocal, which rounds differently.
    const at::Tensor by = divisor.to(row_sum_.options());
    at::Tensor mean;
    int64_t sent = 0;
    if (ways_ == group.size()) {
      mean = row_sum_.resident(row_sum_.take_nodes().at(0)).div_(by);
    } else {
      mean = row_sum_.take_buffer();
      const Peers column = Peers::column(group, ways_);
      at::Tensor own = column.own_slice(mean);
      at::div_out(own, column_sum_.take_root(), by);
      sent = column.all_gather(mean);
    }
    for (const Member& member : members_) {
      const at::Tensor flat = mean.narrow(0, member.offset, flat_length(member.form));
      means.push_back(ways_ == 1 ? unflatten(flat, member.form)
                                 : flat.view(member.form.movedim(member.dim, 0).sizes())
                                       .movedim(0, member.dim)
                                       .to(member.form.scalar_type())
                                       .contiguous());
    }
    return sent;
  }

 private:
  /// A parameter, seen as a matrix whose rows run along `dim`. Each rank of a replica owns `chunk`
  /// consecutive rows, except that the last ranks may have fewer or none. A parameter that is not
  /// sharded is a single row.
  struct Member {
    /// A meta tensor like the shard.
    at::Tensor form;
    int64_t dim = 0;
    int64_t rows = 1;
    int64_t chunk = 1;
    int64_t columns = 0;
    /// Where its chunk starts in a flat shard, which holds one rank's chunks of all parameters end
    /// to end. Short chunks are padded, so the offset is the same on all ranks.
    int64_t offset = 0;
  };

  static std::vector<Member> members_of(std::span<const ShardedParameter> parameters,
                                        int64_t ways) {
    std::vector<Member> members;
    int64_t offset = 0;
    for (const ShardedParameter& parameter : parameters) {
      const at::Tensor& own = parameter.own;
      Member member{
          .form = at::empty_strided(own.sizes(), own.strides(), own.options().device(at::kMeta)),
          .dim = parameter.dim,
          .columns = flat_length(own),
          .offset = offset};
      if (ways > 1) {
        std::vector<int64_t> row = own.sizes().vec();
        row.at(static_cast<size_t>(parameter.dim)) = 1;
        member.rows = parameter.size;
        member.chunk = (parameter.size + ways - 1) / ways;
        member.columns = c10::multiply_integers(row);
      }
      offset += member.chunk * member.columns;
      members.push_back(std::move(member));
    }
    return members;
  }

  /// Lays out whole gradients as a matrix whose row r is the flat shard for rank r of this replica.
  at::Tensor pack(std::span<const at::Tensor> gradients, at::ScalarType dtype) const {
    at::Tensor packed;
    for (size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      const int64_t length = member.chunk * member.columns;
      at::Tensor matrix = gradients[i];
      if (matrix.defined()) {
        matrix =
            ways_ == 1
                ? flatten(matrix, member.form).as_strided({1, length}, {length, 1})
                : matrix.to_dense().movedim(member.dim, 0).reshape({member.rows, member.columns});
      }
      const bool even = member.rows == member.chunk * ways_;
      // A single parameter that divides evenly has that layout already.
      if (members_.size() == 1 && even && matrix.defined()) {
        return matrix.to(dtype).contiguous().view({ways_, length});
      }
      if (!packed.defined()) {
        packed = at::empty({ways_, row_sum_.length()}, row_sum_.options().dtype(dtype));
      }
      const at::Tensor place = packed.narrow(1, member.offset, length);
      const int64_t full = matrix.defined() && length > 0 ? member.rows / member.chunk : 0;
      // The first `full` ranks get a whole chunk. Fill the others' with -0, which is the one number
      // that changes no bit of what it is added to. The next rank then gets any rows that are left.
      place.slice(0, full).fill_(-0.0);
      if (full > 0) {
        place.slice(0, 0, full)
            .copy_(matrix.slice(0, 0, full * member.chunk).reshape({full, length}));
      }
      if (full > 0 && !even) {
        const at::Tensor rest = matrix.slice(0, full * member.chunk).flatten();
        place[full].narrow(0, 0, rest.numel()).copy_(rest);
      }
    }
    return packed;
  }

  /// The slots that the ranks of the row `replica` have in a round.
  SlotRange slots_in(const Group& group, int64_t round, int64_t replica) const {
    const int64_t first = (round * group.size()) + (replica * ways_);
    return {.begin = std::min(first, slots_), .end = std::min(first + ways_, slots_)};
  }

  int64_t ways_;
  std::vector<Member> members_;
  /// The sum within the row: of the whole step if there is one row, and else of a round.
  TreeSum row_sum_;
  /// With several rows, the sum over all rows and rounds. The ranks of a column share that work, so
  /// this covers only this rank's slice of its shard.
  NodeSum column_sum_{1};
  int64_t slots_ = 1;
  int64_t copy_bytes_ = 0;
  bool added_ = false;
};

}  // namespace samestep
