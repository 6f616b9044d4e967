// Lays tokens out in rows.
#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/order/packing.h>

#include <functional>

namespace samestep {

/// Writes a segment's tokens, and returns false if the document does not have them.
using CopySegment = std::function<bool(const Segment& segment, int64_t* out)>;

/// input_ids, labels, position_ids and segment_ids, each of shape (rows, length).
std::vector<at::Tensor> pack_rows(const PackingPlan& plan, std::span<const int64_t> rows,
                                  const CopySegment& copy);

/// A CopySegment's work, from a flat integer tensor on the CPU in which the segment starts at
/// `first`.
bool copy_tokens(const at::Tensor& tokens, int64_t first, int64_t count, int64_t* out);

}  // namespace samestep
