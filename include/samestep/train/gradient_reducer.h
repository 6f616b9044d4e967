// Gradients whose bits do not depend on the number of ranks.
#pragma once

#include <samestep/data/step.h>
#include <samestep/distributed/group.h>
#include <torch/nn/module.h>

#include <functional>

namespace samestep {

/// Takes the place of an all-reduce. The bits hold for one torch build, device model, thread count,
/// batch size and global batch. It keeps O(log S) copies of the gradients for S micro-batches.
class SAMESTEP_API GradientReducer {
 public:
  /// Collective: all ranks start from rank 0's parameters and buffers. The model must outlive this.
  GradientReducer(torch::nn::Module& model, const Group& group);

  /// Collective. Calls `function(batch)` for each of this rank's micro-batches, under generators
  /// seeded from its key, and from the step's initial buffers; the step keeps micro-batch 0's.
  ///
  /// The function returns its mean loss, or a pair of that and a weight (a number or a tensor; by
  /// default its sample count). Gradients become the weighted mean, and are undefined where no
  /// micro-batch reached. Returns the weighted mean loss, or 0 if all weights are 0.
  template <typename Batch, typename Function>
  at::Tensor backward(Step<Batch>& step, Function&& function) {
    return reduce(
        step, [&](size_t i) { return weigh(function(step.batches.at(i)), step.micro_batches[i]); });
  }
  template <typename Batch, typename Function>
  at::Tensor backward(const Step<Batch>& step, Function&& function) {
    return reduce(
        step, [&](size_t i) { return weigh(function(step.batches.at(i)), step.micro_batches[i]); });
  }

  /// The gradient bytes that this rank sent in the last step.
  int64_t bytes_sent() const;

 private:
  using WeightedLoss = std::pair<at::Tensor, double>;

  template <typename Result>
  static WeightedLoss weigh(const Result& result, const MicroBatch& micro_batch) {
    if constexpr (std::is_convertible_v<Result, at::Tensor>) {
      return {result, static_cast<double>(micro_batch.samples)};
    } else {
      const auto& [loss, weight] = result;
      if constexpr (std::is_arithmetic_v<std::remove_cvref_t<decltype(weight)>>) {
        return {loss, static_cast<double>(weight)};
      } else {
        return {loss, weight.template item<double>()};
      }
    }
  }

  at::Tensor reduce(const StepInfo& step, const std::function<WeightedLoss(size_t)>& loss_of);

  torch::nn::Module* model_;
  Group group_;
  std::shared_ptr<class Reduction> reduction_;
};

}  // namespace samestep
