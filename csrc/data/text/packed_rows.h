// Fills the rows of a packing plan with tokens. The C++ and the Python dataset both use it.
#pragma once

#include <samestep/data/text/packed.h>

namespace samestep {

/// A function that writes a column's values for a segment to `out`. It returns false if the
/// document is too short to have them.
template <typename Value>
using CopySegment = std::function<bool(const Segment& segment, Value* out)>;

/// Some rows of a plan. Each method makes columns of the shape (rows, length), and throws
/// std::invalid_argument if its `copy`, which it calls for each segment in turn, returns false.
class RowBatch {
 public:
  RowBatch(const PackingPlan& plan, std::span<const int64_t> rows);

  const std::vector<std::vector<Segment>>& rows() const { return rows_; }

  /// The four columns that all rows have. Without `labels`, the tokens are the labels.
  PackedRows pack(const CopySegment<int64_t>& tokens, const CopySegment<int64_t>& labels,
                  int64_t pad_id) const;

  /// One column of int64 or float, with `padding` after the segments.
  template <typename Value>
  at::Tensor column(const CopySegment<Value>& copy, Value padding) const;

 private:
  int64_t length_;
  std::vector<std::vector<Segment>> rows_;
};

/// Copies `count` values, from index `first` of `values`, to `out`. Returns false if the tensor
/// does not have them, as a CopySegment must. Throws std::invalid_argument unless it is flat and,
/// for int64, of integers or bools.
template <typename Value>
bool copy_values(const at::Tensor& values, int64_t first, int64_t count, Value* out);

/// Throws std::invalid_argument unless a column of this name may be kept.
void check_kept(std::string_view name);

/// The plan for token files. For "concat" it reads their index only as rows are asked for.
PackingPlan plan_of(const TokenFiles& files, int64_t length, std::string_view strategy,
                    std::string_view too_long);

/// The fingerprint of rows that are packed from token files with these options.
std::string packed_fingerprint(const TokenFiles& files, int64_t length, std::string_view strategy,
                               std::string_view too_long);

}  // namespace samestep
