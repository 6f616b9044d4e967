// The products of products.h for many narrow matrices, such as the channels of a depthwise
// convolution. A vector's lanes take neighbouring matrices, and not neighbouring columns.
#pragma once

#include "determinism/kernels/arithmetic/blocks.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// The gradient of a 3 x 3 kernel has just this many rows.
inline constexpr int kNarrowRows = 9;

/// The offsets of one chain's terms, and of some rows, in each operand.
struct NarrowBlock {
  Offsets left_terms;
  Offsets right_terms;
  Offsets left_rows;
  Offsets out_rows;
};

/// Adds one chain to kNarrowRows rows from `row` on, in `matrices` neighbouring matrices.
inline void add_narrow_tile(const NarrowBlock& block, int64_t row, int64_t matrices, bool is_first,
                            const float* left, const float* right, float* out) {
  const int64_t count = least(kNarrowRows, block.left_rows.count - row);
  std::array<int64_t, kNarrowRows> rows;
  unrolled<kNarrowRows>([&](auto r) { rows[r] = block.left_rows.at[row + least(r, count - 1)]; });
  for_vectors(matrices, [&](auto place) {
    std::array<Floats, kNarrowRows> sums;
    unrolled<kNarrowRows>([&](auto r) { sums[r] = Floats{}; });
    for (int64_t k = 0; k < block.left_terms.count; ++k) {
      const Floats factor = place.of(right + block.right_terms.at[k]);
      const float* const term = left + block.left_terms.at[k];
      unrolled<kNarrowRows>(
          [&](auto r) { sums[r] = fused(place.of(term + rows[r]), factor, sums[r]); });
    }
    unrolled<kNarrowRows>([&](auto r) {
      if (r < count) {
        float* const total = out + block.out_rows.at[row + r];
        place.put(total, is_first ? sums[r] : place.of(total) + sums[r]);
      }
    });
  });
}

inline void multiply_narrow(const Product& p) {
  constexpr int64_t kHeight = 32 * kNarrowRows;
  const int64_t matrices = p.out.batch.size();
  const int64_t rows = p.out.rows.size();
  const int64_t depth = p.left.columns.size();
  const int threads = threads_for(4 * matrices * rows * depth * p.out.columns.size());
  // With few rows, the threads share the matrices instead, by whole cache lines.
  const int64_t bands = groups_of(rows, kHeight);
  const int64_t lines = groups_of(matrices, 16);
  const int64_t shares = bands >= 4 * threads ? 1 : least(threads, lines);
  for_stretches(shares * bands, threads, [&](int64_t begin, int64_t end) {
    NarrowBlock block;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = lines * (task / bands) / shares * 16;
      const int64_t count = least(lines * ((task / bands) + 1) / shares * 16, matrices) - first;
      const int64_t top = task % bands * kHeight;
      block.left_rows.take(p.left.rows, top, least(kHeight, rows - top));
      block.out_rows.take(p.out.rows, top, block.left_rows.count);
      for (int64_t term = 0; term < depth; term += p.chain) {
        block.left_terms.take(p.left.columns, term, least(p.chain, depth - term));
        block.right_terms.take(p.right.rows, term, block.left_terms.count);
        for (int64_t column = 0; column < p.out.columns.size(); ++column) {
          const float* const right = p.right.data + p.right.columns.offset(column) + first;
          float* const out = p.out.data + p.out.columns.offset(column) + first;
          for (int64_t row = 0; row < block.left_rows.count; row += kNarrowRows) {
            add_narrow_tile(block, row, count, term == 0, p.left.data + first, right, out);
          }
        }
      }
    }
  });
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
