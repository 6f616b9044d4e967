// Computes gradients whose bits do not depend on the number of ranks.
#pragma once

#include <samestep/data/step.h>
#include <samestep/distributed/group.h>
#include <torch/nn/module.h>

#include <functional>

namespace samestep {

/// Computes a step's gradients on all ranks together, and replaces both `loss.backward()` and an
/// all-reduce. It adds the micro-batches' gradients along one fixed tree, so the result is the same
/// on any number of ranks. The bits still depend on the torch build, the device model, the thread
/// count, the batch size and the global batch.
///
/// It keeps O(log S) copies of the gradients for a step of S micro-batches. Use it from one thread
/// at a time. During backward(), no other thread may draw from torch's default generators.
///
/// ```cpp
/// const samestep::Group group;
/// auto loader = samestep::prepare(dataset, group, {.batch_size = 50, .shuffle = true});
/// samestep::GradientReducer reducer(*model, group);
/// for (auto& step : loader.steps(/*global_batch_size=*/200)) {
///   reducer.backward(step, [&](auto& batch) {
///     return criterion(model->forward(batch.data), batch.target);
///   });
///   optimizer.step();
/// }
/// ```
class SAMESTEP_API GradientReducer {
 public:
  /// Collective. Gives every rank the parameters and buffers of rank 0's `model`, which must
  /// outlive the reducer. Throws std::invalid_argument on every rank if their models differ in
  /// shapes or dtypes.
  GradientReducer(torch::nn::Module& model, const Group& group);

  /// Collective. Calls `function(batch)` for each of this rank's micro-batches in `step`, and
  /// overwrites each parameter's gradient with the weighted mean over all ranks' micro-batches. A
  /// parameter that no micro-batch reached gets an undefined gradient. Returns the weighted mean
  /// loss as a scalar, or 0 if all weights are 0.
  ///
  /// The function returns the micro-batch's mean loss as a floating-point tensor of one element, or
  /// a pair of that and a weight. The weight is a number or a tensor from 0 to 2^64, and defaults
  /// to the number of samples. A micro-batch of weight 0 adds nothing to the gradients or the loss.
  ///
  /// Each call starts from the buffers that the model had at the start of the step, and with
  /// torch's default generators seeded from the micro-batch's key. So dropout and batch norm do not
  /// depend on which rank makes the call. Afterwards every rank has the buffers that slot 0 left.
  ///
  /// Throws std::invalid_argument if the step was divided for another group, if the ranks are at
  /// different steps, or if a loss or a weight is invalid. If a micro-batch fails on one rank, that
  /// rank throws the original exception and the others throw std::runtime_error.
  template <typename Batch, typename Function>
  at::Tensor backward(Step<Batch>& step, Function&& function) {
    return reduce(
        step, [&](size_t i) { return weigh(function(step.batches.at(i)), step.micro_batches[i]); });
  }

  /// Does the same for a const step, whose batches the function gets as const.
  template <typename Batch, typename Function>
  at::Tensor backward(const Step<Batch>& step, Function&& function) {
    return reduce(
        step, [&](size_t i) { return weigh(function(step.batches.at(i)), step.micro_batches[i]); });
  }

  /// Returns how many bytes of gradients this rank sent to other ranks in the last step.
  int64_t bytes_sent() const;

 private:
  using WeightedLoss = std::pair<at::Tensor, double>;

  /// Turns each form of result that backward() accepts into a loss and a weight.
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

  /// The part of backward() that does not depend on the type of the batches. `loss_of(i)` computes
  /// this rank's micro-batch number `i`.
  at::Tensor reduce(const StepInfo& step, const std::function<WeightedLoss(size_t)>& loss_of);

  torch::nn::Module* model_;
  Group group_;
  std::shared_ptr<class Reduction> reduction_;
};

}  // namespace samestep
