// The C++ GradientReducer: the loop over a step's micro-batches. Reduction does the rest, for the
// Python reducer too.
#include <samestep/train/gradient_reducer.h>

#include "reduce/reduction.h"
#include "runtime/error_text.h"

namespace samestep {

GradientReducer::GradientReducer(torch::nn::Module& model, const Group& group)
    : model_(&model), group_(group), reduction_(std::make_shared<Reduction>()) {
  adopt_rank_0(group, model.parameters(), model.buffers());
}

at::Tensor GradientReducer::reduce(const StepInfo& step,
                                   const std::function<WeightedLoss(size_t)>& loss_of) {
  reduction_->begin(group_, step, model_->parameters(), model_->buffers());
  try {
    for (size_t i = 0; i < step.micro_batches.size(); ++i) {
      reduction_->enter();
      const auto [loss, weight] = loss_of(i);
      if (needs_backward(loss, weight)) {
        loss.backward();
      }
      reduction_->leave(loss, weight);
    }
  } catch (const std::exception& error) {
    reduction_->abandon(group_, error_text(error));
    throw;
  } catch (...) {
    reduction_->abandon(group_, "an exception of unknown type");
    throw;
  }
  return reduction_->finish(group_);
}

int64_t GradientReducer::bytes_sent() const {
  return reduction_->bytes_sent();
}

}  // namespace samestep
