// Sums in a sequence that depends on their length alone.
//
// In a block of kSumBlock terms, term i is added to accumulator i % 32. Then accumulator j takes in
// number j + 16, then j + 8, and so on down to j + 1. The sums of several blocks are the terms of a
// further such sum. This is how a warp of a GPU would add them.
#pragma once

#include "determinism/kernels/arithmetic/arithmetic.h"
#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/arithmetic/vector.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

inline constexpr int kAccumulators = 32;

/// The lanes of a vector as float or as double.
template <typename Real>
auto lanes_as(Floats x) {
  if constexpr (std::is_same_v<Real, float>) {
    return x;
  } else {
    return __builtin_convertvector(x, Widened);
  }
}

inline Widened load(const double* from) {
  Widened x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
inline void store(double* to, Widened x) {
  std::memcpy(to, &x, sizeof x);
}

/// Lane i takes in lane i + kLanes / 2, and so on with half the distance.
inline float sum_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return a + b; });
}
inline double sum_lanes(Widened x) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) {
      x[lane] += x[lane + half];
    }
  }
  return x[0];
}

/// The sum of one block. `term(place)` gives the terms at a Whole or a Tail, as Floats or Widened.
template <typename Terms>
[[gnu::flatten]] auto sum_block(int64_t begin, int64_t end, const Terms& term) {
  using Vector = decltype(term(Whole{0}));
  constexpr int kVectors = kAccumulators / kLanes;
  std::array<Vector, kVectors> sums = {};
  for (; begin + kAccumulators <= end; begin += kAccumulators) {
    unrolled<kVectors>([&](auto v) { sums[v] += term(Whole{begin + (v * kLanes)}); });
  }
  unrolled<kVectors>([&](auto v) {
    const int64_t first = begin + (v * kLanes);
    if (first + kLanes <= end) {
      sums[v] += term(Whole{first});
    } else if (first < end) {
      const Vector some = term(Tail{.index = first, .count = end - first});
      const auto lanes = __builtin_convertvector(lane_numbers(), Vector);
      sums[v] += lanes < static_cast<float>(end - first) ? some : Vector{};
    }
  });
  unrolled<kVectors - 1>([&](auto step) {
    // This counts down, so that vector v + half is joined to v before the half is halved.
    constexpr int kFrom = kVectors - 1 - step;
    sums[kFrom - (1 << (31 - __builtin_clz(kFrom)))] += sums[kFrom];
  });
  return sum_lanes(sums[0]);
}

/// The sum of any number of terms, on one thread.
template <typename Terms>
float sum_range(int64_t begin, int64_t end, const Terms& term) {
  if (end - begin <= kSumBlock) {
    return sum_block(begin, end, term);
  }
  int64_t span = kSumBlock;
  while (span * kSumBlock < end - begin) {
    span *= kSumBlock;
  }
  std::array<float, kSumBlock> parts;
  int64_t count = 0;
  for (; begin < end; begin += span) {
    parts[count++] = sum_range(begin, least(begin + span, end), term);
  }
  return sum_block(0, count, [&](auto place) { return place.of(parts.data()); });
}

template <Term kTerm, typename Real = float, typename Place>
auto term_of(Place place, const float* x, const float* y, Floats center, Floats scale) {
  const auto value = lanes_as<Real>(place.of(x));
  if constexpr (kTerm == Term::Value) {
    return value;
  } else if constexpr (kTerm == Term::Scaled) {
    return value * scale;
  } else {
    const auto centered = value - lanes_as<Real>(center);
    if constexpr (kTerm == Term::Square) {
      return centered * centered;
    } else if constexpr (kTerm == Term::Product) {
      return lanes_as<Real>(place.of(y)) * centered;
    } else {
      return place.of(y) * (centered * scale);
    }
  }
}

/// sum_blocks() with a vector's lanes on neighbouring terms of one sum.
template <Term kTerm, typename Real>
void sum_along_runs(const Sums& s, int64_t blocks, int threads, Real* out) {
  for_stretches(s.outer * blocks * s.columns, threads, [&](int64_t begin, int64_t end) {
    std::array<float, kSumBlock> joined_x;
    std::array<float, kSumBlock> joined_y;
    int64_t column = begin % s.columns;
    int64_t block = begin / s.columns % blocks;
    int64_t outer = begin / s.columns / blocks;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = block * kSumBlock;
      const int64_t count = least(kSumBlock, (s.pieces * s.run) - first);
      const int64_t piece = s.pieces == 1 ? 0 : first / s.run;
      const int64_t inside = first - (piece * s.run);
      const int64_t start = ((((outer * s.pieces) + piece) * s.columns) + column) * s.run;
      // A block that spans several pieces is copied together first.
      const auto terms = [&](const float* array, float* joined) -> const float* {
        if (inside + count <= s.run) {
          return array + start + inside;
        }
        for (int64_t done = 0, skip = inside, at = start; done < count; at += s.columns * s.run) {
          const int64_t length = least(s.run - skip, count - done);
          std::memcpy(joined + done, array + at + skip, length * sizeof(float));
          done += length;
          skip = 0;
        }
        return joined;
      };
      const float* x = terms(s.x, joined_x.data());
      const float* y = nullptr;
      if constexpr (kTerm == Term::Product) {
        y = s.shares_y ? s.y + first : terms(s.y, joined_y.data());
      }
      const Floats center = all(s.centers == nullptr ? 0 : s.centers[(outer * s.columns) + column]);
      out[task] = sum_block(0, count, [&](auto place) {
        return term_of<kTerm, Real>(place, x, y, center, Floats{});
      });
      if (++column == s.columns) {
        column = 0;
        block = block + 1 == blocks ? 0 : block + 1;
        outer += block == 0 ? 1 : 0;
      }
    }
  });
}

/// sum_blocks() with a vector's lanes on neighbouring sums, for runs of one element.
template <Term kTerm, typename Real>
void sum_across_columns(const Sums& s, int64_t blocks, int threads, Real* out) {
  const int64_t wanted = groups_of(s.columns, groups_of(threads, s.outer * blocks));
  const int64_t width = least(1024, groups_of(wanted, 16) * 16);
  const int64_t strips = groups_of(s.columns, width);
  for_stretches(s.outer * blocks * strips, threads, [&](int64_t begin, int64_t end) {
    const int64_t pitch = width + 16;
    auto* const sums = reinterpret_cast<Real*>(scratch(Scratch::Totals, 2 * kAccumulators * pitch));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % strips * width;
      const int64_t count = least(width, s.columns - column);
      const int64_t first = task / strips % blocks * kSumBlock;
      const int64_t outer = task / strips / blocks;
      const int64_t terms = least(kSumBlock, s.pieces - first);
      const int64_t used = least(kAccumulators, terms);
      const float* centers = kTerm == Term::Normalized || s.centers == nullptr
                                 ? nullptr
                                 : s.centers + (outer * s.columns) + column;
      // Narrow rows are taken in their sequence. Wide ones are taken for one accumulator after the
      // other, since only one of those fits into the cache.
      const int64_t hop = count <= 128 ? 1 : kAccumulators;
      for (int64_t start = 0; start < least(hop, terms); ++start) {
        for (int64_t i = start; i < terms; i += hop) {
          const int64_t piece = first + i;
          const int64_t at = (((outer * s.pieces) + piece) * s.columns) + column;
          const float* x = s.x + at;
          const float* y = s.y == nullptr ? nullptr : s.y + at;
          const Floats own_center = all(kTerm == Term::Normalized ? s.centers[piece] : 0);
          const Floats scale = all(kTerm >= Term::Normalized ? s.scales[piece] : 1);
          Real* const sum = sums + (i % kAccumulators * pitch);
          for_vectors(count, [&](auto place) {
            const Floats center = centers == nullptr ? own_center : place.of(centers);
            const auto before =
                i < kAccumulators ? lanes_as<Real>(Floats{}) : load(sum + place.index);
            store(sum + place.index, before + term_of<kTerm, Real>(place, x, y, center, scale));
          });
        }
      }
      // The accumulators that got no term hold 0, so they need not be added.
      for (int64_t half = kAccumulators / 2; half > 0; half /= 2) {
        for (int64_t j = 0; j < least(half, used - half); ++j) {
          Real* const sum = sums + (j * pitch);
          for (int64_t i = 0; i < count; i += kLanes) {
            store(sum + i, load(sum + i) + load(sum + (half * pitch) + i));
          }
        }
      }
      std::memcpy(out + (task / strips * s.columns) + column, sums, count * sizeof(Real));
    }
  });
}

template <Term kTerm, typename Real>
void sum_blocks_of(Sums s, Real* out) {
  const int64_t blocks = groups_of(s.pieces * s.run, kSumBlock);
  const int threads = threads_for(8 * s.outer * s.pieces * s.columns * s.run);
  if constexpr (kTerm < Term::Normalized) {
    if (s.columns == 1) {
      s.run *= s.pieces;
      s.pieces = 1;
    }
    if (s.run > 1 || s.shares_y) {
      sum_along_runs<kTerm>(s, blocks, threads, out);
      return;
    }
  }
  sum_across_columns<kTerm>(s, blocks, threads, out);
}

inline void sum_blocks(const Sums& sums, float* out) {
  constexpr std::array kByTerm = {
      sum_blocks_of<Term::Value, float>, sum_blocks_of<Term::Square, float>,
      sum_blocks_of<Term::Product, float>, sum_blocks_of<Term::Normalized, float>,
      sum_blocks_of<Term::Scaled, float>};
  kByTerm[static_cast<size_t>(sums.term)](sums, out);
}

inline void wide_sum_blocks(const Sums& sums, double* out) {
  constexpr std::array kByTerm = {sum_blocks_of<Term::Value, double>,
                                  sum_blocks_of<Term::Square, double>,
                                  sum_blocks_of<Term::Product, double>};
  kByTerm[static_cast<size_t>(sums.term)](sums, out);
}

/// Each output is one chain of fused multiply-adds, which starts from 0.
inline void weigh(const Taps& taps, const float* x, float* out) {
  const int threads = threads_for(8 * taps.outer * taps.starts[taps.outputs] * taps.inner);
  if (taps.inner == 1) {
    // The lanes take neighbouring outer indices, whose inputs are transposed into scratch memory.
    for_stretches(groups_of(taps.outer, kLanes), threads, [&](int64_t begin, int64_t end) {
      float* const columns = scratch(Scratch::Left, (taps.inputs + kLanes) * kLanes);
      for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
        const int64_t rows = least(kLanes, taps.outer - first);
        for_vectors(taps.inputs, [&](auto place) {
          Square square;
          unrolled<kLanes>([&](auto r) {
            square[r] = place.of(x + ((first + least(r, rows - 1)) * taps.inputs));
          });
          transpose(square);
          std::memcpy(columns + (place.index * kLanes), square.data(), sizeof square);
        });
        for_vectors(taps.outputs, [&](auto place) {
          Square square = {};
          for (int64_t j = place.index; j < least(place.index + kLanes, taps.outputs); ++j) {
            Floats sum = {};
            for (int64_t t = taps.starts[j]; t < taps.starts[j + 1]; ++t) {
              sum = fused(all(taps.weights[t]), load(columns + (taps.picks[t] * kLanes)), sum);
            }
            square[j - place.index] = sum;
          }
          transpose(square);
          for (int64_t r = 0; r < rows; ++r) {
            place.put(out + ((first + r) * taps.outputs), square[r]);
          }
        });
      }
    });
    return;
  }
  for_stretches(taps.outer * taps.outputs, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* const inputs = x + (row / taps.outputs * taps.inputs * taps.inner);
      const int64_t first = taps.starts[row % taps.outputs];
      const int64_t last = taps.starts[(row % taps.outputs) + 1];
      for_vectors(taps.inner, [&](auto place) {
        Floats sum = {};
        for (int64_t t = first; t < last; ++t) {
          sum = fused(all(taps.weights[t]), place.of(inputs + (taps.picks[t] * taps.inner)), sum);
        }
        place.put(out + (row * taps.inner), sum);
      });
    }
  });
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
