// Matrix products, which also are the convolutions.
//
// Each output adds its terms in their sequence, by fused multiply-adds. A chain starts from 0 and
// takes Product::chain terms. The chains' results are added in their sequence too. Everything else
// in this file only arranges for the operands to be in the caches, in the manner of Goto and van de
// Geijn.
#pragma once

#include "determinism/kernels/arithmetic/blocks.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// A tile is the outputs that are in registers at one time: this many rows of one panel.
inline constexpr int kTileRows = 6;
/// The rows whose totals are kept in scratch memory while blocks of the right operand pass by.
inline constexpr int64_t kMostRows = 1020;
/// The rows that are worked on together.
inline constexpr int64_t kFewRows = 96;

/// The right operand is copied in blocks of at most this many columns, and block_floats() numbers.
inline int64_t block_columns() {
  return least(kLongestSide, block_floats() / (3 * kChain) / kPanelWidth * kPanelWidth);
}

/// Some terms of a tile's outputs.
struct Tile {
  /// Term k of row r is `left[rows[r] + terms[k]]` times row k of the panel.
  const float* left;
  const int64_t* rows;
  const int64_t* terms;
  int64_t depth;
  int64_t chain;
  const float* panel;
  /// Two rows of the left operand that a later tile needs.
  std::array<const float*, 2> later;
  /// Vector v of row r of the totals is at `totals + total_rows[r] + total_columns[v * kLanes]`.
  float* totals;
  const int64_t* total_rows;
  const int64_t* total_columns;
  /// How many of the rows exist, and how many lanes of a row's last vector.
  int64_t height;
  int64_t last_lanes;
  /// Whether these terms start the totals.
  bool is_first;
  /// Whether they end them, and an alpha other than 1 must then be applied.
  bool finishes;
  float alpha;
  float beta;
  /// The addend's first row in a panel, or null, and the distance between its rows.
  const float* addend;
  int64_t addend_pitch;
};

template <int kVectors>
using TileSums = std::array<Floats, kTileRows * kVectors>;

/// Calls `body(sum, total, lanes, row, vector)` for each vector of a tile, where `total` is its
/// place among the totals. kWhole promises that all rows and lanes exist.
template <int kVectors, bool kWhole, typename Body>
[[gnu::always_inline]] inline void for_totals(const Tile& t, TileSums<kVectors>& sums,
                                              const Body& body) {
  std::array<float*, kVectors> columns;
  unrolled<kVectors>([&](auto v) { columns[v] = t.totals + t.total_columns[v * kLanes]; });
  unrolled<kTileRows>([&](auto r) __attribute__((always_inline)) {
    if (kWhole || r < t.height) {
      const int64_t row = t.total_rows[r];
      unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
        const int64_t lanes = kWhole || v + 1 < kVectors ? kLanes : t.last_lanes;
        body(sums[(r * kVectors) + v], columns[v] + row, lanes, r, v);
      });
    }
  });
}

/// Computes the chain that begins with term `begin`. If kStep is not 0, the terms lie that far
/// apart, and their table need not be read.
template <int kVectors, int kStep>
[[gnu::always_inline]] inline void run_chain(const Tile& t, int64_t begin,
                                             TileSums<kVectors>& sums) {
  std::array<const float*, kTileRows> lines;
  unrolled<kTileRows>([&](auto r) {
    lines[r] =
        t.left + (kStep == kTileRows ? t.rows[0] + r : t.rows[r]) + (kStep == 0 ? 0 : t.terms[0]);
  });
  unrolled<kTileRows * kVectors>([&](auto i) { sums[i] = Floats{}; });
  const auto offset = [terms = t.terms](int64_t k) { return kStep == 0 ? terms[k] : k * kStep; };
  const float* const panel = t.panel;
  const auto add_term = [&](int64_t k) __attribute__((always_inline)) {
    std::array<Floats, kVectors> right;
    unrolled<kVectors>([&](auto v) { right[v] = load(panel + (k * kPanelWidth) + (v * kLanes)); });
    unrolled<kTileRows>([&](auto r) {
      const Floats factor = all(lines[r][offset(k)]);
      unrolled<kVectors>([&](auto v) {
        sums[(r * kVectors) + v] = fused(factor, right[v], sums[(r * kVectors) + v]);
      });
    });
  };
  const int64_t end = least(begin + t.chain, t.depth);
  int64_t k = begin;
  for (; k + 8 <= end; k += 8) {
    // The CPU does not foresee the next tile's factors, or this one's totals, so they are asked
    // for.
    if (kStep != kTileRows) {
      fetch_soon(t.later[k / 8 % 2] + offset(k));
    }
    if (const int64_t row = k / 8; row < t.height) {
      unrolled<kVectors>([&](auto v) {
        __builtin_prefetch(t.totals + t.total_rows[row] + t.total_columns[v * kLanes], 1);
      });
    }
    unrolled<8>([&](auto i) { add_term(k + i); });
  }
  for (; k < end; ++k) {
    add_term(k);
  }
}

template <int kVectors, bool kWhole, int kStep = 0>
[[gnu::noinline, gnu::flatten]] void add_to_tile(const Tile& t) {
  TileSums<kVectors> sums;
  TileSums<kVectors> earlier;
  for (int64_t begin = 0;; begin += t.chain) {
    run_chain<kVectors, kStep>(t, begin, sums);
    if (begin > 0) {
      unrolled<kTileRows * kVectors>([&](auto i) { sums[i] = earlier[i] + sums[i]; });
    } else if (!t.is_first) {
      for_totals<kVectors, kWhole>(t, sums, [](Floats& sum, float* total, int64_t lanes, auto...) {
        Floats before;
        move_run<false>(total, before, lanes);
        sum = before + sum;
      });
    }
    if (begin + t.chain >= t.depth) {
      break;
    }
    unrolled<kTileRows * kVectors>([&](auto i) { earlier[i] = sums[i]; });
  }
  if (t.finishes) {
    unrolled<kTileRows * kVectors>([&, alpha = t.alpha](auto i) { sums[i] *= alpha; });
  }
  if (t.addend != nullptr) {
    for_totals<kVectors, kWhole>(t, sums, [&](Floats& sum, float*, int64_t, auto r, auto v) {
      sum = fused(all(t.beta), load(t.addend + (r * t.addend_pitch) + (v * kLanes)), sum);
    });
  }
  for_totals<kVectors, kWhole>(t, sums, [](Floats& sum, float* total, int64_t lanes, auto...) {
    move_run<true>(total, sum, lanes);
  });
}

inline Matrices transposed(const Matrices& m) {
  return {.data = m.data, .batch = m.batch, .rows = m.columns, .columns = m.rows};
}

inline int64_t last_stride(const Axis& axis) {
  return axis.dimensions == 0 ? 1 : axis.strides[axis.dimensions - 1];
}

/// Whether the terms of a row lie so far apart that each would need a cache line of its own.
inline bool needs_copy(const Matrices& left) {
  return last_stride(left.columns) >= 16 || last_stride(left.columns) <= -16;
}

/// An estimate of the time that the product takes, in multiply-adds.
inline int64_t cost_of(const Product& p) {
  // This is the share of an axis, in sixteenths, that cannot be moved as whole vectors.
  const auto scattered = [](const Axis& axis) -> int64_t {
    if (axis.dimensions == 0 || last_stride(axis) != 1) {
      return 16;
    }
    const int64_t run = axis.sizes[axis.dimensions - 1];
    return axis.dimensions == 1 || run % kLanes == 0 ? 0 : least(16, 16 * kLanes / run);
  };
  const auto moving = [&](const Matrices& m) {
    const int64_t slow = 5 + scattered(m.rows);
    return m.rows.size() * m.columns.size() * (2 + (scattered(m.columns) * slow / 16)) * kLanes / 8;
  };
  const int64_t rows = p.out.rows.size();
  const int64_t columns = p.out.columns.size();
  const int64_t depth = p.left.columns.size();
  // A tile of one vector's width does not keep the CPU busy.
  const int64_t width = most(groups_of(columns, kLanes) * kLanes, 3 * kLanes / 2);
  return (groups_of(rows, kTileRows) * kTileRows * width * depth) + moving(p.out) +
         (moving(p.right) * groups_of(rows, kMostRows)) +
         (needs_copy(p.left) ? 2 * moving(transposed(p.left)) * groups_of(columns, block_columns())
                             : 0);
}

/// Computes some rows of up to block_columns() columns of one matrix of a product.
class ProductPart {
 public:
  ProductPart(const Product& product, int64_t matrix, int64_t column, int64_t width)
      : p_(product),
        matrix_(matrix),
        column_(column),
        width_(width),
        depth_(p_.left.columns.size()),
        block_depth_(least(kLongestSide, block_floats() / groups_of(width, kPanelWidth) /
                                             kPanelWidth / kChain * kChain)),
        right_(Scratch::Right, least(depth_, block_depth_), width) {
    out_columns_.take(p_.out.columns, column_, width_);
    // An addend that is the result itself must be read before any total is written.
    in_place_ = p_.addend.data != p_.out.data || depth_ <= block_depth_;
    for (int64_t first = 0; first < width_; first += kLanes) {
      in_place_ = in_place_ && out_columns_.advance_by(1, first, least(kLanes, width_ - first));
    }
  }

  void compute(int64_t begin, int64_t end) {
    const int64_t kept_rows = in_place_ ? end : kMostRows;
    const int64_t most_rows = depth_ <= block_depth_ ? kFewRows : kept_rows;
    // Equal heights avoid a last few rows for which all blocks would be copied again.
    const int64_t height =
        groups_of(groups_of(end - begin, groups_of(end - begin, most_rows)), kTileRows) * kTileRows;
    const Panels spare(Scratch::Totals, in_place_ ? 0 : height, width_);
    for (int64_t top = begin; top < end; top += height) {
      const int64_t bottom = least(top + height, end);
      for (int64_t term = 0; term < depth_; term += block_depth_) {
        if (top == begin || depth_ > block_depth_) {
          take_block(term);
        }
        for (int64_t row = top; row < bottom; row += kFewRows) {
          Panels own = spare;
          own.data = in_place_ ? nullptr : spare.at(row - top, 0);
          add_block(row, least(kFewRows, bottom - row), term, own);
        }
      }
    }
  }

 private:
  float* start_of(const Matrices& m) const { return m.data + m.batch.offset(matrix_); }

  void take_block(int64_t term) {
    terms_.take(p_.right.rows, term, least(block_depth_, depth_ - term));
    columns_.take(p_.right.columns, column_, width_);
    move_block<false>(start_of(p_.right), terms_, columns_, right_);
    terms_.take(p_.left.columns, term, terms_.count);
    if (needs_copy(p_.left)) {
      copied_terms_.take(axis(kLongestSide, kTileRows), 0, terms_.count);
    }
  }

  /// Copies the left operand's `rows_`, so that each tile's factors lie in the sequence of their
  /// use. `rows_` then point into the copy, which is returned.
  const float* copy_left(int64_t tiles) {
    const int64_t pitch = (terms_.count * kTileRows) + 16;
    float* const copy = scratch(Scratch::Left, tiles * pitch);
    const float* const left = start_of(p_.left);
    std::array<bool, kFewRows / kTileRows> adjacent = {};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      adjacent[tile] = rows_.advance_by(1, tile * kTileRows, kTileRows);
    }
    for (int64_t k = 0; k < terms_.count; ++k) {
      const float* const line = left + terms_.at[k];
      // The CPU does not foresee jumps this far, so the line of a later term is asked for now.
      const float* const later = left + terms_.at[least(k + 8, terms_.count - 1)];
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t* const from = &rows_.at[tile * kTileRows];
        float* const to = copy + (tile * pitch) + (k * kTileRows);
        fetch_soon(later + from[0]);
        if (adjacent[tile]) {
          std::memcpy(to, line + from[0], kTileRows * sizeof(float));
        } else {
          unrolled<kTileRows>([&](auto r) { to[r] = line[from[r]]; });
        }
      }
    }
    for (int64_t r = 0; r < (tiles + 1) * kTileRows; ++r) {
      rows_.at[r] = (r / kTileRows * pitch) + (r % kTileRows);
    }
    return copy;
  }

  /// Copies `count` rows of the addend, or only one if they are all the same, as a bias's are.
  Panels take_addend(int64_t row, int64_t count) {
    const Panels addend(Scratch::Addend, count, width_);
    rows_.take(p_.addend.rows, row, count);
    columns_.take(p_.addend.columns, column_, width_);
    move_block<false>(start_of(p_.addend), rows_, columns_, addend);
    return addend;
  }

  /// Adds the block's terms, of which `term` is the first, to `count` rows. Unless the totals are
  /// kept in the result itself, they are in `spare`.
  void add_block(int64_t row, int64_t count, int64_t term, const Panels& spare) {
    static constexpr auto kByVectors = []<int... I>(std::integer_sequence<int, I...>) {
      return std::array{add_to_tile<I + 1, false>...};
    }(std::make_integer_sequence<int, kPanelVectors>());
    const bool is_last = term + block_depth_ >= depth_;
    const bool adds = is_last && p_.addend.data != nullptr;
    const bool one_row = p_.addend.rows.dimensions <= 1 && p_.addend.rows.strides[0] == 0;
    const Panels addend = adds ? take_addend(row, one_row ? 1 : count) : spare;

    rows_.take(p_.left.rows, row, least(count + kTileRows, p_.left.rows.size() - row));
    const int64_t tiles = groups_of(count, kTileRows);
    // The last tile is filled up with a row that exists. Those results are never written.
    for (int64_t r = rows_.count; r < (tiles + 1) * kTileRows; ++r) {
      rows_.at[r] = rows_.at[count - 1];
    }
    const bool copied = needs_copy(p_.left);
    const float* const left = copied ? copy_left(tiles) : start_of(p_.left);
    out_rows_.take(in_place_ ? p_.out.rows : axis(kLongestSide, kPanelWidth), in_place_ ? row : 0,
                   count);
    std::array<int64_t, kPanelWidth> in_panel;
    unrolled<kPanelVectors>([&](auto v) { in_panel[v * kLanes] = v * kLanes; });

    const bool adjacent = terms_.advance_by(1, 0, terms_.count);
    const auto add_uncopied =
        adjacent ? add_to_tile<kPanelVectors, true, 1> : add_to_tile<kPanelVectors, true>;
    const auto add_to_whole = copied ? add_to_tile<kPanelVectors, true, kTileRows> : add_uncopied;

    Tile tile = {};
    tile.left = left;
    tile.terms = (copied ? copied_terms_ : terms_).at.data();
    tile.depth = terms_.count;
    tile.chain = p_.chain;
    tile.is_first = term == 0;
    tile.finishes = is_last && p_.alpha != 1;
    tile.alpha = p_.alpha;
    tile.beta = p_.beta;
    tile.addend_pitch = one_row ? 0 : kPanelWidth;
    float* const out = start_of(p_.out);
    for (int64_t r = 0; r < count; r += kTileRows) {
      tile.rows = &rows_.at[r];
      tile.total_rows = &out_rows_.at[r];
      tile.height = least(kTileRows, count - r);
      for (int64_t column = 0; column < width_; column += kPanelWidth) {
        const int64_t across = least(kPanelWidth, width_ - column);
        tile.panel = right_.at(0, column);
        tile.totals = in_place_ ? out : spare.at(0, column);
        tile.total_columns = in_place_ ? &out_columns_.at[column] : in_panel.data();
        tile.last_lanes = in_place_ ? ((across - 1) % kLanes) + 1 : kLanes;
        tile.addend = adds ? addend.at(one_row ? 0 : r, column) : nullptr;
        const int64_t pair = 2 * (column / kPanelWidth % (kTileRows / 2));
        const float* const start = left + (adjacent ? tile.terms[0] : 0);
        tile.later = {start + tile.rows[kTileRows + pair], start + tile.rows[kTileRows + pair + 1]};
        if (across == kPanelWidth && tile.height == kTileRows) {
          add_to_whole(tile);
        } else {
          kByVectors[groups_of(across, kLanes) - 1](tile);
        }
      }
    }
    if (is_last && !in_place_) {
      out_rows_.take(p_.out.rows, row, count);
      move_block<true>(out, out_rows_, out_columns_, spare);
    }
  }

  const Product& p_;
  int64_t matrix_;
  int64_t column_;
  int64_t width_;
  int64_t depth_;
  int64_t block_depth_;
  Panels right_;
  /// Whether the totals are kept in the result itself, which takes whole vectors of adjacent
  /// columns.
  bool in_place_;
  Offsets rows_;
  Offsets columns_;
  Offsets terms_;
  Offsets copied_terms_;
  Offsets out_rows_;
  Offsets out_columns_;
};

/// No matrix may be empty.
inline void multiply(const Product& given) {
  // The transposed product has the same terms, and may suit the vectors better.
  const Product turned{.left = transposed(given.right),
                       .right = transposed(given.left),
                       .out = transposed(given.out),
                       .addend = transposed(given.addend),
                       .alpha = given.alpha,
                       .beta = given.beta,
                       .chain = given.chain};
  const Product& p = cost_of(turned) < cost_of(given) ? turned : given;
  const int64_t matrices = p.out.batch.size();
  const int64_t tiles = groups_of(p.out.rows.size(), kTileRows);
  const int64_t panels = groups_of(p.out.columns.size(), kPanelWidth);
  const int threads = threads_for(matrices * cost_of(p));
  // Each thread gets a stretch of a list that has all tiles' rows for one strip of columns after
  // the other. Threads that share a strip each copy its right operand, so for few rows there are
  // more.
  int64_t strips = groups_of(panels * kPanelWidth, block_columns());
  while (tiles * kTileRows < 2 * kFewRows && strips < panels &&
         (matrices * strips) % threads != 0) {
    ++strips;
  }
  for_stretches(matrices * strips * tiles, threads, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin / tiles; part * tiles < end; ++part) {
      const int64_t left = panels * (part % strips) / strips * kPanelWidth;
      const int64_t right = panels * ((part % strips) + 1) / strips * kPanelWidth;
      ProductPart(p, part / strips, left, least(right, p.out.columns.size()) - left)
          .compute(most(begin - (part * tiles), 0) * kTileRows,
                   least((end - (part * tiles)) * kTileRows, p.out.rows.size()));
    }
  });
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
