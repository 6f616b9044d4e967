#pragma once

#include <ATen/core/Tensor.h>
#include <samestep/export.h>

namespace samestep::detail {

/// table.index_select(0, rows), but faster for shuffled rows on the CPU. Not API.
SAMESTEP_API at::Tensor select_rows(const at::Tensor& table, at::IntArrayRef rows);

}  // namespace samestep::detail
