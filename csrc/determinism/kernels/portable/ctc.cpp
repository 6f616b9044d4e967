// The loss of connectionist temporal classification, by the recursions of Graves, Fernández, Gomez
// and Schmidhuber (2006), in logarithms. Each sequence is one thread's.
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

/// One overload has its lengths as tensors, and the other as lists.
Integers lengths_in(const IValue& given) {
  if (!given.isTensor()) {
    return given.toIntVector();
  }
  const Tensor lengths = given.toTensor().to(at::kLong).contiguous();
  return {lengths.const_data_ptr<int64_t>(), lengths.const_data_ptr<int64_t>() + lengths.numel()};
}

/// Applies a formula to `count` adjacent floats of each array. The first array gets the result.
void apply_to_rows(const arithmetic::Formula& formula, int64_t count,
                   std::initializer_list<const float*> arrays) {
  std::array<arithmetic::Operand, arithmetic::kMostArguments + 1> operands;
  std::ranges::transform(arrays, operands.begin(), [](const float* array) {
    return arithmetic::Operand{.data = array, .step = sizeof(float)};
  });
  math().apply(formula, operands.data(), count, 1);
}

/// A batch of sequences. The states of one are its labels, with a blank before and after each.
struct Sequences {
  /// In float32, as [sequence][time][class].
  Tensor scores;
  Integers times;
  std::vector<Integers> states;
  int64_t most_states = 1;

  Sequences(const Tensor& log_probs, const Tensor& targets, const IValue& input_lengths,
            const IValue& target_lengths, int64_t blank)
      : times(lengths_in(input_lengths)) {
    const Integers lengths = lengths_in(target_lengths);
    expect(log_probs.dim() == 3 && log_probs.scalar_type() == at::kFloat &&
           std::ssize(times) == log_probs.size(1) && lengths.size() == times.size() &&
           (targets.scalar_type() == at::kLong || targets.scalar_type() == at::kInt) &&
           (targets.dim() == 1 || (targets.dim() == 2 && targets.size(0) == log_probs.size(1))));
    scores = dense_floats(log_probs.transpose(0, 1));
    const Integers labels = lengths_in(targets);
    for (int64_t b = 0, start = 0; b < std::ssize(times); ++b) {
      const int64_t room = targets.dim() == 1 ? targets.size(0) - start : targets.size(1);
      expect(times[b] >= 0 && times[b] <= log_probs.size(0) && lengths[b] >= 0 &&
             lengths[b] <= room);
      Integers& own = states.emplace_back((2 * lengths[b]) + 1, blank);
      for (int64_t i = 0; i < lengths[b]; ++i) {
        own[(2 * i) + 1] = labels[start + i];
      }
      expect(std::ranges::min(own) >= 0 && std::ranges::max(own) < log_probs.size(2));
      most_states = std::max<int64_t>(most_states, std::ssize(own));
      start += targets.dim() == 1 ? lengths[b] : targets.size(1);
    }
  }

  const float* scores_at(int64_t b, int64_t t) const {
    return floats_of(scores) + (((b * scores.size(1)) + t) * scores.size(2));
  }

  template <typename Work>
  void for_each(const Work& work) const {
    const int threads = arithmetic::threads_for(64 * scores.size(0) * scores.size(1) * most_states);
    arithmetic::for_stretches(scores.size(0), threads, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) {
        work(b);
      }
    });
  }

  /// Calls `visit(t, row)` at each time, where `row` has the logarithm of the probability of all
  /// paths up to each state. With `backward`, both the times and the states go from the last to the
  /// first.
  template <typename Visit>
  void walk(int64_t b, bool backward, const Visit& visit) const {
    static const arithmetic::Formula& advance = formula_named("ctc_advance");
    const Integers own = backward ? Integers(states[b].rbegin(), states[b].rend()) : states[b];
    const int64_t count = std::ssize(own);
    // A path may leap over a blank, unless the labels on both sides of it are the same.
    std::vector<float> leaps(count, kNever);
    for (int64_t s = 2; s < count; ++s) {
      leaps[s] = own[s] == own[s - 2] ? kNever : 0;
    }
    // Two states that nothing reaches come first. Before the first time, all paths are at the
    // start.
    std::vector<float> row(count + 2, kNever);
    std::vector<float> next = row;
    std::vector<float> emitted(count);
    row[2] = 0;
    for (int64_t i = 0; i < times[b]; ++i) {
      const int64_t t = backward ? times[b] - 1 - i : i;
      const float* const now = scores_at(b, t);
      std::ranges::transform(own, emitted.begin(), [&](int64_t label) { return now[label]; });
      apply_to_rows(advance, count,
                    {&next[2], &row[2], &row[1], row.data(), leaps.data(), emitted.data()});
      row.swap(next);
      visit(t, &row[2]);
    }
  }
};

Pair ctc_loss(const Tensor& log_probs, const Tensor& targets, const IValue& input_lengths,
              const IValue& target_lengths, int64_t blank) {
  const Sequences all(log_probs, targets, input_lengths, target_lengths, blank);
  const int64_t batch = log_probs.size(1);
  const Tensor alphas = at::full({batch, log_probs.size(0), all.most_states}, kNever, at::kFloat);
  // A path ends in the last blank, or in the label before it.
  const Tensor ends = at::full({2, batch}, kNever, at::kFloat);
  all.for_each([&](int64_t b) {
    const int64_t count = std::ssize(all.states[b]);
    floats_of(ends)[b] = count == 1 ? 0 : kNever;
    all.walk(b, /*backward=*/false, [&](int64_t t, const float* row) {
      std::copy_n(row, count, floats_of(alphas) + (b * alphas.stride(0)) + (t * all.most_states));
      floats_of(ends)[b] = row[count - 1];
      floats_of(ends)[batch + b] = row[count - 2];
    });
  });
  return {ends[0].logaddexp(ends[1]).neg_(), alphas};
}

Tensor ctc_loss_backward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                         const IValue& input_lengths, const IValue& target_lengths,
                         const Tensor& given_losses, const Tensor& given_alphas, int64_t blank,
                         bool zero_infinity) {
  const Sequences all(log_probs, targets, input_lengths, target_lengths, blank);
  const int64_t classes = log_probs.size(2);
  const Tensor alphas = dense_floats(given_alphas);
  const Tensor losses = dense_floats(given_losses);
  const Tensor weights = dense_floats(grad);
  expect(alphas.sizes().equals({log_probs.size(1), log_probs.size(0), all.most_states}) &&
         losses.numel() == log_probs.size(1) && weights.numel() == losses.numel());
  const Tensor out = at::zeros(log_probs.sizes(), at::kFloat);
  const arithmetic::Formula& exp = formula_named("exp");
  all.for_each([&](int64_t b) {
    const float loss = floats_of(losses)[b];
    if (zero_infinity && loss == -kNever) {
      return;
    }
    const Integers& own = all.states[b];
    std::vector<float> shares(own.size());
    all.walk(b, /*backward=*/true, [&](int64_t t, const float* betas) {
      const float* const scores = all.scores_at(b, t);
      const float* const alpha = floats_of(alphas) + (b * alphas.stride(0)) + (t * all.most_states);
      for (size_t s = 0; s < own.size(); ++s) {
        shares[s] = alpha[s] + betas[own.size() - 1 - s] + loss - scores[own[s]];
      }
      float* const row = floats_of(out) + (t * out.stride(0)) + (b * classes);
      apply_to_rows(exp, std::ssize(own), {shares.data(), shares.data()});
      apply_to_rows(exp, classes, {row, scores});
      for (size_t s = 0; s < own.size(); ++s) {
        row[own[s]] -= shares[s];
      }
      // A sequence that no path can give has no gradient.
      const float weight = loss == -kNever ? std::nanf("") : floats_of(weights)[b];
      std::transform(row, row + classes, row, [weight](float x) { return x * weight; });
    });
  });
  return out;
}

}  // namespace

void add_ctc(Table& table) {
  table["_ctc_loss"] = computed_by(ctc_loss);
  table["_ctc_loss_backward"] = computed_by(ctc_loss_backward);
}

}  // namespace samestep::portable
