// Documents of tokens as a dataset of rows of one length.
#pragma once

#include <samestep/order/packing.h>
#include <torch/data/datasets/base.h>

#include <functional>

namespace samestep {

/// int64 tensors of one shape: a row, or a batch of rows.
struct SAMESTEP_API PackedRows {
  at::Tensor input_ids;
  /// Unshifted; -100 on padding and on each segment's first token.
  at::Tensor labels;
  /// From 0 in each segment.
  at::Tensor position_ids;
  /// From 1; 0 is padding.
  at::Tensor segment_ids;

  static PackedRows collate(const std::vector<PackedRows>& rows);

  void for_each_tensor(const std::function<void(at::Tensor&)>& visitor) {
    for (at::Tensor* tensor : {&input_ids, &labels, &position_ids, &segment_ids}) {
      visitor(*tensor);
    }
  }
};

class SAMESTEP_API Packed : public torch::data::datasets::Dataset<Packed, PackedRows> {
 public:
  /// Returns all tokens of a document, as a flat integer tensor.
  using Read = std::function<at::Tensor(int64_t document)>;

  Packed(std::span<const int64_t> lengths, Read read, int64_t length,
         std::string_view strategy = "best_fit");

  PackedRows get(size_t index) override;
  std::optional<size_t> size() const override { return plan_->rows(); }

  /// Tells which documents a row comes from.
  const PackingPlan& plan() const { return *plan_; }

 private:
  std::shared_ptr<const PackingPlan> plan_;
  Read read_;
};

}  // namespace samestep
