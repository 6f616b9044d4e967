#include <samestep/train/gradient_reducer.h>

#include "train/reduction.h"

namespace samestep {

GradientReducer::GradientReducer(torch::nn::Module& model, const Group& group)
    : model_(&model),
      group_(group),
      reduction_(std::make_shared<Reduction>(group.peers(), model.parameters(), model.buffers())) {}

at::Tensor GradientReducer::run(const StepInfo& step,
                                const std::function<WeightedLoss(size_t)>& loss_of) {
  const Peers& peers = group_.peers();
  reduction_->begin(peers, step, model_->parameters(), model_->buffers());
  try {
    for (size_t i = 0; i < step.micro_batches.size(); ++i) {
      reduction_->enter();
      const auto [loss, weight] = loss_of(i);
      check_micro_batch(loss, weight);
      if (weight > 0 && (loss.requires_grad() || !c10::GradMode::is_enabled())) {
        loss.backward();
      }
      reduction_->leave(loss, weight);
    }
  } catch (const std::exception& error) {
    reduction_->abandon(&peers, error.what());
    throw;
  } catch (...) {
    reduction_->abandon(&peers, "");
    throw;
  }
  return reduction_->finish(peers);
}

int64_t GradientReducer::bytes_sent() const {
  return reduction_->bytes_sent();
}

}  // namespace samestep
