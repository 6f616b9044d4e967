// Attention for a band of queries at a time, so that a thread holds only that band's scores. Each
// query has all its scores at once, so its result is that of plain products and a plain softmax.
#pragma once

#include "determinism/kernels/arithmetic/products.h"
#include "determinism/kernels/arithmetic/rows.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// Some queries of one head. There are kChain of them, so that a band is one chain in the sums over
/// all queries which give the gradients of the keys and the values.
class Band {
 public:
  Band(const Attention& attention, int64_t head, int64_t first)
      : a_(attention),
        head_(head),
        first_(first),
        count_(least(kChain, a_.query.rows.size() - first)),
        keys_(a_.causal ? least(first + count_, a_.key.rows.size()) : a_.key.rows.size()) {}

  void attend() const {
    const Matrices scores = scores_in(Scratch::Scores);
    multiply({.left = own(a_.query), .right = transposed(shared(a_.key)), .out = scores});
    std::array<float, kChain> sums;
    for (int64_t r = 0; r < count_; ++r) {
      float* const row = scores.data + (r * pitch());
      const int64_t seen = scale_and_mask(r, row);
      const float top = largest(row, seen);
      // A query that may see no key gets zeros, as in torch.
      const float shift = top == -kInfinity ? 0 : top;
      write_exponentials(row, seen, shift, row);
      const float sum = sum_of(row, seen);
      sums[r] = sum == 0 ? 1 : sum;
      *row_of(a_.log_sums, r) = shift + log(all(sums[r]))[0];
    }
    multiply({.left = scores, .right = shared(a_.value), .out = own(a_.out)});
    for (int64_t r = 0; r < count_; ++r) {
      float* const row = row_of(a_.out, r);
      for_vectors(a_.out.columns.size(),
                  [&](auto place) { place.put(row, place.of(row) / sums[r]); });
    }
  }

  void attend_backward(const AttentionGradients& grads) const {
    const Matrices weights = scores_in(Scratch::Scores);
    const Matrices slopes = scores_in(Scratch::ScoreGradients);
    multiply({.left = own(a_.query), .right = transposed(shared(a_.key)), .out = weights});
    multiply({.left = own(grads.out), .right = transposed(shared(a_.value)), .out = slopes});
    for (int64_t r = 0; r < count_; ++r) {
      float* const weight = weights.data + (r * pitch());
      float* const slope = slopes.data + (r * pitch());
      write_exponentials(weight, scale_and_mask(r, weight), *row_of(a_.log_sums, r), weight);
      const float mean =
          sum_of_products(row_of(grads.out, r), row_of(a_.out, r), a_.out.columns.size());
      for_vectors(keys_, [&, scale = a_.scale](auto place) {
        place.put(slope, place.of(weight) * (place.of(slope) - mean) * scale);
      });
    }
    const auto add = [&](const Matrices& left, const Matrices& right, const Matrices& total) {
      multiply({.left = transposed(left), .right = right, .out = total, .addend = total});
    };
    add(weights, own(grads.out), shared(grads.value));
    add(slopes, own(a_.query), shared(grads.key));
    multiply({.left = slopes, .right = shared(a_.key), .out = own(grads.query)});
  }

 private:
  float* row_of(const Matrices& m, int64_t r) const {
    return m.data + m.batch.offset(head_) + m.rows.offset(first_ + r);
  }

  /// The band's rows of a matrix that has one for each query.
  Matrices own(const Matrices& m) const {
    return {.data = row_of(m, 0), .rows = axis(count_, m.rows.strides[0]), .columns = m.columns};
  }

  /// The rows that the band may see, of a matrix that has one for each key.
  Matrices shared(const Matrices& m) const {
    const int64_t sharers = a_.query.batch.size() / a_.key.batch.size();
    return {.data = m.data + m.batch.offset(head_ / sharers),
            .rows = axis(keys_, m.rows.strides[0]),
            .columns = m.columns};
  }

  /// An odd number of cache lines, so that the rows do not compete for places in the cache.
  int64_t pitch() const { return (groups_of(keys_, 16) | 1) * 16; }

  Matrices scores_in(Scratch use) const {
    return {.data = scratch(use, count_ * pitch()),
            .rows = axis(count_, pitch()),
            .columns = axis(keys_, 1)};
  }

  /// Turns the products of query r into scores. Returns how many keys it may see, and writes zeros
  /// for the later ones.
  int64_t scale_and_mask(int64_t r, float* row) const {
    const int64_t seen = a_.causal ? least(first_ + r + 1, keys_) : keys_;
    const Floats scale = all(a_.scale);
    if (a_.mask.data == nullptr) {
      for_vectors(seen, [=](auto place) { place.put(row, place.of(row) * scale); });
    } else {
      const float* const mask = row_of(a_.mask, r);
      for_vectors(seen,
                  [=](auto place) { place.put(row, fused(place.of(row), scale, place.of(mask))); });
    }
    std::memset(row + seen, 0, (keys_ - seen) * sizeof(float));
    return seen;
  }

  const Attention& a_;
  int64_t head_;
  int64_t first_;
  int64_t count_;
  int64_t keys_;
};

inline int attention_threads(const Attention& a) {
  return threads_for(4 * a.query.batch.size() * a.query.rows.size() * a.key.rows.size() *
                     a.key.columns.size());
}

inline void attend(const Attention& attention) {
  const int64_t heads = attention.query.batch.size();
  const int64_t bands = groups_of(attention.query.rows.size(), kChain);
  for_stretches(heads * bands, attention_threads(attention), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      Band(attention, task / bands, task % bands * kChain).attend();
    }
  });
}

inline void attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  // All queries that add to the gradient of one head of keys are one thread's, in their sequence.
  const int64_t heads = attention.key.batch.size();
  const int64_t sharers = attention.query.batch.size() / heads;
  for_stretches(heads, attention_threads(attention), [&](int64_t begin, int64_t end) {
    for (int64_t head = begin * sharers; head < end * sharers; ++head) {
      for (int64_t first = 0; first < attention.query.rows.size(); first += kChain) {
        Band(attention, head, first).attend_backward(gradients);
      }
    }
  });
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
