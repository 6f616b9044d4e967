// A scheduler that lowers the rate on a plateau, and that a checkpoint can hold.
#pragma once

#include <samestep/train/checkpoint/checkpoint.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

namespace samestep {

/// Stands in for LibTorch's scheduler of this name, whose counters are private and so cannot be
/// saved. It hands each metric on to one of those, and remembers it. A load gives the same metrics
/// to a new one. Save the optimizer too, since the rates are its own.
///
/// ```cpp
/// using Plateau = samestep::ReduceLROnPlateauScheduler;
/// Plateau scheduler(optimizer, Plateau::min, /*factor=*/0.5F, /*patience=*/2);
/// scheduler.step(/*metric=*/0.25F);
/// samestep::save_checkpoint("run.samestep", samestep::Group(),
///                           {{"optimizer", &optimizer}, {"scheduler", &scheduler}});
/// ```
class SAMESTEP_API ReduceLROnPlateauScheduler : public Saveable {
 public:
  using Stock = torch::optim::ReduceLROnPlateauScheduler;
  using enum Stock::SchedulerMode;
  using enum Stock::ThresholdMode;

  /// Takes the arguments of LibTorch's scheduler, apart from `verbose`, and throws as that does.
  /// `optimizer` must outlive it.
  explicit ReduceLROnPlateauScheduler(torch::optim::Optimizer& optimizer,
                                      Stock::SchedulerMode mode = min, float factor = 0.1F,
                                      int patience = 10, double threshold = 1e-4,
                                      Stock::ThresholdMode threshold_mode = rel, int cooldown = 0,
                                      const std::vector<float>& min_lr = {}, double eps = 1e-8)
      : optimizer_(&optimizer), patience_(patience), cooldown_(cooldown), make_([=, &optimizer] {
          return std::make_unique<Stock>(optimizer, mode, factor, patience, threshold,
                                         threshold_mode, cooldown, min_lr, eps);
        }) {}

  /// Takes an epoch's metric, and lowers the rates if that has stopped improving.
  void step(float metric) {
    metrics_.push_back(metric);
    scheduler_->step(metric);
  }

  Values state_dict() const override;
  void load_state_dict(const Values& state) override;

 private:
  torch::optim::Optimizer* optimizer_;
  int patience_;
  int cooldown_;
  std::function<std::unique_ptr<Stock>()> make_;
  std::unique_ptr<Stock> scheduler_ = make_();
  std::vector<float> metrics_;
};

}  // namespace samestep
