// Fills the rows of a packing plan with tokens. The C++ and the Python dataset both use it.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/order/packing.h>

#include <functional>

namespace samestep {

/// A function that writes a segment's tokens to `out`. It returns false if the document is too
/// short to have them.
using CopySegment = std::function<bool(const Segment& segment, int64_t* out)>;

/// Returns input_ids, labels, position_ids and segment_ids for the given rows of the plan, each of
/// shape (rows, length). It calls `copy` once for each segment, row by row and from left to right,
/// and throws std::invalid_argument if that returns false.
std::vector<at::Tensor> pack_rows(const PackingPlan& plan, std::span<const int64_t> rows,
                                  const CopySegment& copy);

/// Copies `count` tokens, from index `first` of `tokens`, to `out` as int64. Returns false if the
/// tensor does not have them, as a CopySegment must. Throws std::invalid_argument unless it is a
/// flat integer tensor.
bool copy_tokens(const at::Tensor& tokens, int64_t first, int64_t count, int64_t* out);

}  // namespace samestep
