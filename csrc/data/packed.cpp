// Implements the C++ dataset of packed rows on top of pack_rows().
#include <ATen/ops/stack.h>
#include <samestep/data/packed.h>

#include "base/error.h"
#include "data/packed_rows.h"

namespace samestep {

PackedRows PackedRows::collate(const std::vector<PackedRows>& rows) {
  const auto stack = [&](at::Tensor PackedRows::* column) {
    std::vector<at::Tensor> tensors(rows.size());
    std::ranges::transform(rows, tensors.begin(), column);
    return at::stack(tensors);
  };
  return {.input_ids = stack(&PackedRows::input_ids),
          .labels = stack(&PackedRows::labels),
          .position_ids = stack(&PackedRows::position_ids),
          .segment_ids = stack(&PackedRows::segment_ids)};
}

Packed::Packed(std::span<const int64_t> lengths, Read read, int64_t length,
               std::string_view strategy)
    : plan_(std::make_shared<PackingPlan>(lengths, length, strategy)), read_(std::move(read)) {
  require(static_cast<bool>(read_), "Packed: read must be a function; got none. Pass one.");
}

PackedRows Packed::get(size_t index) {
  const auto row = static_cast<int64_t>(index);
  const auto columns = pack_rows(*plan_, {&row, 1}, [&](const Segment& segment, int64_t* out) {
    return copy_tokens(read_(segment.document), segment.offset, segment.length, out);
  });
  return {.input_ids = columns[0][0],
          .labels = columns[1][0],
          .position_ids = columns[2][0],
          .segment_ids = columns[3][0]};
}

}  // namespace samestep
