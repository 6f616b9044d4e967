// The losses, metrics and weights of a step's micro-batches, and their means over all ranks.
#pragma once

#include <samestep/train/reduce/accumulation.h>

#include "train/reduce/tree_sum.h"

namespace samestep {

/// What the caller's function has returned for one micro-batch.
struct Score {
  using Form = detail::Returned::Form;

  Form form = Form::Loss;
  /// "loss" and any metrics.
  Metrics values = {};
  /// Nothing if the function gave none.
  std::optional<Weight> weight = std::nullopt;
};

/// Makes a score from the tensors and the plain numbers that a function has returned. "weight" may
/// be among either. Throws std::invalid_argument unless there is a "loss" that is one
/// floating-point number, all others are real numbers, and no weight is known to lie outside 0 to
/// 2^64.
Score make_score(Score::Form form, Metrics tensors, const std::map<std::string, double>& numbers);

/// Makes a weight that is a CPU tensor wait as one on a GPU does, so that tests reach that code.
void defer_cpu_weights(bool on);

/// The sum of a float64 vector along the tree, computed on its device.
at::Tensor tree_total(at::Tensor values);

/// Collects this rank's scores of one step.
class Scores {
 public:
  /// One value of one micro-batch. The weight is the value of the name "weight".
  struct Entry {
    int64_t slot = 0;
    std::string name;
    /// The form of the result that gave it. A default weight counts as given by a lone loss.
    Score::Form form = Score::Form::Loss;
    double value = 0;

    auto fields() { return std::tie(slot, name, form, value); }
  };
  /// Adds a micro-batch. `weight` is the score's own or the default.
  void add(int64_t slot, const Score& score, const Weight& weight);
  /// The weights of the slots of `share`, as a float64 vector on `device`.
  at::Tensor weights(Share share, at::Device device) const;
  /// Copies all values to the host, which is the one time in a step that it waits for a GPU.
  /// Returns the slots whose weight is above 0. Throws std::invalid_argument if a weight is out of
  /// range. `others` are further float64 tensors, which are replaced by copies on the host.
  std::vector<int64_t> fetch(std::vector<at::Tensor>& others);
  /// What the other ranks must know. Call it after fetch().
  const std::vector<Entry>& report() const { return entries_; }

  struct Means {
    /// For each name, the weighted mean over the micro-batches that gave it, or 0 if they have no
    /// weight. If any gave its weight by name, "weight" is the sum of all weights.
    std::map<std::string, double> values;
    /// Whether any micro-batch gave its values by name.
    bool named = false;
    /// A refusal if the weights look like something else.
    std::optional<std::string> refusal;
  };
  /// Combines all ranks' reports of a step with this many slots.
  static Means combine(const std::vector<std::vector<Entry>>& reports, int64_t slots);

 private:
  std::vector<Entry> entries_;
  /// For each entry, a float64 scalar that holds its value until fetch(), or nothing.
  std::vector<at::Tensor> waiting_;
};

}  // namespace samestep
