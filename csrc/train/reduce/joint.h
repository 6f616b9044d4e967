// The encodings of a step whose loss sees the whole global batch.
//
// The method is the gradient cache of Gao et al., "Scaling Deep Contrastive Learning Batch Size
// under Memory Limited Setup" (2021): encode each micro-batch and drop its graph, differentiate the
// loss by the encodings, and then encode each again to take its rows of that gradient back to the
// parameters. Here every rank computes the whole loss, so only the encodings travel.
#pragma once

#include <map>

#include "distributed/agreement.h"

namespace samestep {

/// One step's encodings. An encoding is a list of tensors, each with a row for each sample or the
/// like.
class JointEncodings {
 public:
  /// Keeps the first encoding of this rank's next micro-batch, which has `slot`. Throws
  /// std::invalid_argument if a tensor has no rows, or the encoding differs from the earlier ones
  /// in more than its rows.
  void hold(int64_t slot, const std::vector<at::Tensor>& encoding);

  /// Collective. Returns all ranks' encodings, joined in the sequence of their slots, as leaves
  /// that can take a gradient. The ranks first agree on `fields`. Tensors that are not on the CPU
  /// arrive on `device`.
  std::vector<at::Tensor> join(const Group& group, const Record& fields, std::string_view remedy,
                               at::Device device);
  /// Whether this rank has the step's first micro-batch. It is known after join().
  bool leads() const { return leads_; }

  /// Returns a scalar whose gradient by the second `encoding` of this rank's micro-batch `index` is
  /// that of the loss by the first. Throws std::invalid_argument if the two differ in their shapes.
  at::Tensor second_loss(size_t index, const std::vector<at::Tensor>& encoding);
  /// A scalar that tells whether the last second_loss() was given other values than hold().
  const at::Tensor& differed() const { return differed_; }

 private:
  /// Where a micro-batch's rows of one tensor lie.
  struct Rows {
    int64_t slot = 0;
    int64_t count = 0;
  };

  /// What a rank tells the others about one tensor of its encodings.
  struct Column {
    TensorForm form;
    int64_t trainable = 0;
    std::vector<Rows> rows;

    auto fields() { return std::tie(form, trainable, rows); }
  };

  /// Puts rows that were joined rank by rank, as `listed`, into the sequence of their slots.
  /// Appends them to `joined_`, and where each slot's rows start to `starts_`.
  void add_joined(const at::Tensor& rows, const std::vector<Rows>& listed);

  /// The slots and the first encodings of this rank's micro-batches.
  std::vector<int64_t> slots_;
  std::vector<std::vector<at::Tensor>> held_;
  /// For each tensor of an encoding, whether it has required a gradient.
  std::vector<int64_t> trainable_;
  std::vector<at::Tensor> joined_;
  /// For each tensor, the row of `joined_` at which each slot starts.
  std::vector<std::map<int64_t, int64_t>> starts_;
  bool leads_ = false;
  at::Tensor differed_;
};

}  // namespace samestep
