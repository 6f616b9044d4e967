// Writes the four columns of packed rows. PackedRows in samestep/data/packed.h defines them.
#include "data/packed_rows.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/ops/empty.h>

#include <numeric>

#include "base/error.h"
#include "runtime/tensor_digest.h"

namespace samestep {

std::vector<at::Tensor> pack_rows(const PackingPlan& plan, std::span<const int64_t> rows,
                                  const CopySegment& copy) {
  constexpr int64_t kIgnored = -100;
  std::vector<at::Tensor> columns(4);
  for (at::Tensor& column : columns) {
    column = at::empty({std::ssize(rows), plan.length()}, at::kLong);
  }
  auto* ids = columns[0].data_ptr<int64_t>();
  auto* labels = columns[1].data_ptr<int64_t>();
  auto* positions = columns[2].data_ptr<int64_t>();
  auto* segments = columns[3].data_ptr<int64_t>();
  int64_t at = 0;
  for (const int64_t row : rows) {
    const int64_t end = at + plan.length();
    int64_t number = 0;
    for (const Segment& segment : plan.row(row)) {
      require(copy(segment, ids + at),
              "Packed: document {} had at least {} tokens when it was planned, and has fewer now. "
              "Pack data that does not change.",
              segment.document, segment.offset + segment.length);
      std::copy_n(ids + at, segment.length, labels + at);
      // A segment's first token has no label, because it would be predicted from the last token
      // of another document.
      labels[at] = kIgnored;
      std::iota(positions + at, positions + at + segment.length, 0);
      std::fill_n(segments + at, segment.length, ++number);
      at += segment.length;
    }
    // The padding's position_ids count from 0 like those of a segment. Attention kernels that find
    // the segments from position_ids then keep the padding apart from the last document.
    std::fill(ids + at, ids + end, 0);
    std::fill(labels + at, labels + end, kIgnored);
    std::iota(positions + at, positions + end, 0);
    std::fill(segments + at, segments + end, 0);
    at = end;
  }
  return columns;
}

bool copy_tokens(const at::Tensor& tokens, int64_t first, int64_t count, int64_t* out) {
  if (tokens.dim() != 1 || !at::isIntegralType(tokens.scalar_type(), /*includeBool=*/false)) {
    fail("Packed: a document must be a flat sequence of integers; got {}. Tokenize it first.",
         describe(tokens));
  }
  if (first < 0 || first + count > tokens.numel()) {
    return false;
  }
  const at::Tensor plain = tokens.cpu().contiguous();
  AT_DISPATCH_V2(plain.scalar_type(), "Packed", AT_WRAP([&] {
                   std::copy_n(plain.const_data_ptr<scalar_t>() + first, count, out);
                 }),
                 AT_EXPAND(AT_INTEGRAL_TYPES_V2));
  return true;
}

}  // namespace samestep
