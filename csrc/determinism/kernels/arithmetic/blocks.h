// Moves a block of a matrix, which may lie in memory in any way, into and out of a layout that
// vectors can go through.
#pragma once

#include "determinism/kernels/arithmetic/arithmetic.h"
#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/arithmetic/vector.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// How many vectors wide a panel is. AVX-512 and NEON have 32 registers, and the others 16.
#if SAMESTEP_LANES == 16 || defined(SAMESTEP_NEON)
inline constexpr int kPanelVectors = 4;
#else
inline constexpr int kPanelVectors = 2;
#endif
inline constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

/// The most rows or columns that a block has.
inline constexpr int64_t kLongestSide = 1024;

/// The offsets of a stretch of an axis.
struct Offsets {
  int64_t count = 0;
  std::array<int64_t, kLongestSide + 16> at;

  void take(const Axis& axis, int64_t first, int64_t length) {
    count = length;
    axis.offsets(first, length, at.data());
  }

  /// Whether each of `length` offsets from `first` on is `step` more than the one before.
  bool advance_by(int64_t step, int64_t first, int64_t length) const {
    int64_t differences = 0;
    for (int64_t i = first + 1; i < first + length; ++i) {
      differences |= at[i] - at[i - 1] - step;
    }
    return differences == 0;
  }
};

/// A block in scratch memory. It is cut into panels of kPanelWidth columns, each of which has its
/// rows one after the other.
struct Panels {
  float* data;
  /// The distance between two panels.
  int64_t pitch;

  Panels(Scratch use, int64_t rows, int64_t columns)
      // The extra cache line keeps the panels from competing for the same places in the cache.
      : data(scratch(use, ((rows * kPanelWidth) + 16) * groups_of(columns, kPanelWidth))),
        pitch((rows * kPanelWidth) + 16) {}

  float* at(int64_t row, int64_t column) const {
    const auto place = static_cast<uint64_t>(column);
    return data + (place / kPanelWidth * pitch) + (row * kPanelWidth) + (place % kPanelWidth);
  }
};

/// Moves `count` floats, which are at most a vector, between the matrix and `x`.
template <bool kWrites>
[[gnu::always_inline]] inline void move_run(float* matrix, Floats& x, int64_t count) {
  if constexpr (kWrites) {
    count == kLanes ? store(matrix, x) : store_first(matrix, x, count);
  } else {
    x = count == kLanes ? load(matrix) : load_first(matrix, count);
  }
}

/// move_block() for one vector's worth of columns, which are not adjacent in the matrix. The next
/// vector's worth lies about `later` elements further on.
template <bool kWrites>
void move_scattered(float* matrix, const Offsets& rows, const int64_t* columns, int64_t width,
                    int64_t later, float* panel) {
  for (int64_t row = 0; row < rows.count; row += kLanes) {
    const int64_t height = least(kLanes, rows.count - row);
    float* const own = panel + (row * kPanelWidth);
    if (height > 1 && rows.advance_by(1, row, height)) {
      float* const start = matrix + rows.at[row];
      const auto move_square = [&](auto down, auto across) __attribute__((always_inline)) {
        Square square;
        if constexpr (kWrites) {
          unrolled<kLanes>(
              [&](auto r) { square[r] = r < down ? load(own + (r * kPanelWidth)) : Floats{}; });
          transpose(square);
        }
        unrolled<kLanes>([&](auto c) {
          if (c < across) {
            fetch_soon(start + columns[c] + later);
            move_run<kWrites>(start + columns[c], square[c], down);
          } else {
            square[c] = Floats{};
          }
        });
        if constexpr (!kWrites) {
          transpose(square);
          unrolled<kLanes>([&](auto r) {
            if (r < down) {
              store(own + (r * kPanelWidth), square[r]);
            }
          });
        }
      };
      constexpr std::integral_constant<int64_t, kLanes> kFull;
      height == kLanes&& width == kLanes ? move_square(kFull, kFull) : move_square(height, width);
      continue;
    }
    for (int64_t r = 0; r < height; ++r) {
      float* const line = matrix + rows.at[row + r];
      float* const own_line = own + (r * kPanelWidth);
      if constexpr (!kWrites) {
        store(own_line, Floats{});
      }
      for (int64_t c = 0; c < width; ++c) {
        (kWrites ? line[columns[c]] : own_line[c]) = kWrites ? own_line[c] : line[columns[c]];
      }
    }
  }
}

/// Reads a block of `matrix` into the panels or, with kWrites, writes it from them. Reading fills a
/// row's last vector up with zeros.
template <bool kWrites>
void move_block(float* matrix, const Offsets& rows, const Offsets& columns, const Panels& panels) {
  struct Run {
    int64_t in_matrix;
    float* in_panels;
    int64_t width;
  };
  std::array<Run, kLongestSide / kLanes> runs;
  int64_t count = 0;
  for (int64_t column = 0; column < columns.count; column += kLanes) {
    const int64_t width = least(kLanes, columns.count - column);
    float* const own = panels.at(0, column);
    if (columns.advance_by(1, column, width) && columns.count > 1) {
      runs[count++] = {.in_matrix = columns.at[column], .in_panels = own, .width = width};
    } else if (!kWrites && columns.advance_by(0, column, width)) {
      for (int64_t row = 0; row < rows.count; ++row) {
        store(own + (row * kPanelWidth), all(matrix[rows.at[row] + columns.at[column]]));
      }
    } else {
      const int64_t later =
          columns.at[least(column + kLanes, columns.count - 1)] - columns.at[column];
      move_scattered<kWrites>(matrix, rows, &columns.at[column], width, later, own);
    }
  }
  // Adjacent columns are moved row by row, which is how they lie in memory.
  for (int64_t row = 0, height = count > 0 ? rows.count : 0; row < height; ++row) {
    float* const line = matrix + rows.at[row];
    // The CPU does not foresee a jump to another row, so a later one is asked for now.
    const float* const later = matrix + rows.at[least(row + 4, height - 1)];
    for (int64_t i = 0; i < count; ++i) {
      fetch_soon(later + runs[i].in_matrix);
      float* const own = runs[i].in_panels + (row * kPanelWidth);
      Floats x = kWrites ? load(own) : Floats{};
      move_run<kWrites>(line + runs[i].in_matrix, x, runs[i].width);
      if constexpr (!kWrites) {
        store(own, x);
      }
    }
  }
}

inline void copy(const Matrices& from, const Matrices& to) {
  constexpr int64_t kColumns = 64;
  const int64_t rows = from.rows.size();
  const int64_t columns = from.columns.size();
  const int64_t height = columns <= 16 ? 256 : 64;
  const int64_t strips = groups_of(rows, height);
  const int threads = threads_for(16 * from.batch.size() * rows * columns);
  for_stretches(from.batch.size() * strips, threads, [&](int64_t begin, int64_t end) {
    const Panels block(Scratch::Totals, height, kColumns);
    std::array<Offsets, 3> offsets;
    auto& [from_rows, to_rows, across] = offsets;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task % strips * height;
      from_rows.take(from.rows, row, least(height, rows - row));
      to_rows.take(to.rows, row, from_rows.count);
      for (int64_t column = 0; column < columns; column += kColumns) {
        across.take(from.columns, column, least(kColumns, columns - column));
        move_block<false>(from.data + from.batch.offset(task / strips), from_rows, across, block);
        across.take(to.columns, column, across.count);
        move_block<true>(to.data + to.batch.offset(task / strips), to_rows, across, block);
      }
    }
  });
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
