// Softmax and layer norm, which go over each row a few times while it is in the cache.
#pragma once

#include "determinism/kernels/arithmetic/elementary.h"
#include "determinism/kernels/arithmetic/sums.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// Calls `body(row, start)` for each row, where `start` is the index of its first element.
template <typename Body>
void for_rows(Rows rows, const Body& body) {
  for_stretches(rows.count, threads_for(32 * rows.count * rows.length),
                [&](int64_t begin, int64_t end) {
                  for (int64_t row = begin; row < end; ++row) {
                    body(row, row * rows.length);
                  }
                });
}

/// The largest element that is not NaN, or minus infinity.
inline float largest(const float* x, int64_t count) {
  const auto larger = [](Floats a, Floats b) { return at_least(a, b); };
  // Two chains are enough to hide how long a comparison takes.
  Floats even = all(-kInfinity);
  Floats odd = even;
  for_vectors(count, [&](auto place) {
    const Floats next = larger(even, place.filled(place.of(x), -kInfinity));
    even = odd;
    odd = next;
  });
  // Which of two zeros wins depends on the lanes, so both become +0.
  return fold_lanes(larger(even, odd), larger) + 0.0F;
}

/// Writes exp(x - shift) for each element. `out` may be `x`.
[[gnu::flatten]] inline void write_exponentials(const float* x, int64_t count, float shift,
                                                float* out) {
  for_vectors(count, [&](auto place) { place.put(out, exp(place.of(x) - shift)); });
}

inline float sum_of(const float* x, int64_t count) {
  return sum_range(0, count, [x](auto place) { return place.of(x); });
}

inline float sum_of_products(const float* x, const float* y, int64_t count) {
  return sum_range(0, count, [x, y](auto place) { return place.of(x) * place.of(y); });
}

inline void softmax(Rows rows, bool logarithm, const float* x, float* out) {
  for_rows(rows, [=](int64_t /*row*/, int64_t start) {
    const float* const in = x + start;
    float* const y = out + start;
    const float shift = largest(in, rows.length);
    write_exponentials(in, rows.length, shift, y);
    const Floats sum = all(sum_of(y, rows.length));
    const Floats by = logarithm ? log(sum) : 1.0F / sum;
    for_vectors(rows.length, [=](auto place) {
      place.put(y, logarithm ? (place.of(in) - shift) - by : place.of(y) * by);
    });
  });
}

inline void softmax_backward(Rows rows, bool logarithm, const float* grad, const float* y,
                             float* out) {
  for_rows(rows, [=](int64_t /*row*/, int64_t start) {
    const float* const g = grad + start;
    float* const result = out + start;
    if (logarithm) {
      const Floats sum = all(sum_of(g, rows.length));
      write_exponentials(y + start, rows.length, 0, result);
      for_vectors(rows.length, [=](auto place) {
        place.put(result, fused(-place.of(result), sum, place.of(g)));
      });
    } else {
      const float sum = sum_of_products(g, y + start, rows.length);
      for_vectors(rows.length, [=](auto place) {
        place.put(result, place.of(y + start) * (place.of(g) - sum));
      });
    }
  });
}

inline void layer_norm(const LayerNorm& norm, float eps, float* out) {
  const int64_t length = norm.rows.length;
  const auto count = static_cast<float>(length);
  for_rows(norm.rows, [=](int64_t row, int64_t start) {
    const float* const x = norm.x + start;
    const float mean = sum_of(x, length) / count;
    const float squares = sum_range(0, length, [=](auto place) {
      return term_of<Term::Square>(place, x, nullptr, all(mean), Floats{});
    });
    const Floats scale = 1.0F / sqrt(all((squares / count) + eps));
    for_vectors(length, [=](auto place) {
      place.put(out + start,
                fused((place.of(x) - mean) * scale, place.of(norm.weight), place.of(norm.bias)));
    });
    norm.mean[row] = mean;
    norm.inverse_deviation[row] = scale[0];
  });
}

inline void layer_norm_backward(const LayerNorm& norm, const float* grad, float* out) {
  const int64_t length = norm.rows.length;
  const auto count = static_cast<float>(length);
  for_rows(norm.rows, [=](int64_t row, int64_t start) {
    const float mean = norm.mean[row];
    const float scale = norm.inverse_deviation[row];
    const auto normalized = [=](auto place) { return (place.of(norm.x + start) - mean) * scale; };
    const auto weighted = [=](auto place) {
      return place.of(grad + start) * place.of(norm.weight);
    };
    const float shift = sum_range(0, length, weighted) / count;
    const float slope =
        sum_range(0, length, [=](auto place) { return weighted(place) * normalized(place); }) /
        count;
    for_vectors(length, [=](auto place) {
      place.put(out + start,
                fused(-normalized(place), all(slope), weighted(place) - shift) * scale);
    });
  });
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
