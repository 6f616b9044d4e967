// Saves and restores the schedulers, which in LibTorch have no serialization. The rates themselves
// are the optimizer's, and are saved with that.
#include <ATen/ops/tensor.h>
#include <samestep/train/checkpoint/plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

#include "base/lists.h"
#include "train/checkpoint/fields.h"

namespace samestep {
namespace {

/// LRScheduler offers its count of steps to subclasses, as a protected member.
struct StepCount : torch::optim::LRScheduler {
  static constexpr auto kMember = &StepCount::step_count_;
};

/// A checkpoint may hold the counters of LibTorch's scheduler in place of the metrics. This returns
/// metrics that lead to those counters. NaN is never an improvement, so it stands for a bad
/// epoch, and a cooldown follows `patience` + 1 of those.
std::vector<float> metrics_behind(const Values& counters, int patience, int cooldown) {
  const int64_t cooling = std::get<int64_t>(counters.at("cooldown_counter"));
  const int64_t bad = cooling > 0 ? patience + 1 + std::max<int64_t>(cooldown - cooling, 0)
                                  : std::get<int64_t>(counters.at("num_bad_epochs"));
  std::vector metrics(
      static_cast<size_t>(in_range("load_checkpoint", "bad epochs", bad, 0, 1 << 30)),
      std::numeric_limits<float>::quiet_NaN());
  // A best that is still the initial one would count as one more bad epoch.
  const auto best = static_cast<float>(std::get<double>(counters.at("best")));
  if (best != std::numeric_limits<float>::max() && best != std::numeric_limits<float>::min()) {
    metrics.insert(metrics.begin(), best);
  }
  return metrics;
}

}  // namespace

std::function<void()> transfer_scheduler(Fields fields, torch::optim::LRScheduler& scheduler,
                                         bool saveable) {
  const std::type_info& type = typeid(scheduler);
  require(saveable || type == typeid(torch::optim::StepLR),
          "samestep: a checkpoint holds LibTorch's own schedulers; got {}, which may have more "
          "fields. Derive it from samestep::Saveable too. Its count of steps is saved anyway, so "
          "state_dict() may return {{}}.",
          c10::demangle(type.name()));
  unsigned* const count = &(scheduler.*StepCount::kMember);
  int64_t saved = *count;
  fields("step_count", saved);
  fields.check(std::in_range<unsigned>(saved), "step_count", "is out of range");
  return [count, saved] { *count = static_cast<unsigned>(saved); };
}

Values ReduceLROnPlateauScheduler::state_dict() const {
  return {{"metrics", at::tensor(at::ArrayRef(metrics_))}};
}

void ReduceLROnPlateauScheduler::load_state_dict(const Values& state) {
  if (state.contains("metrics")) {
    const at::Tensor saved = std::get<at::Tensor>(state.at("metrics")).contiguous();
    metrics_.assign(saved.data_ptr<float>(), saved.data_ptr<float>() + saved.numel());
  } else {
    metrics_ = metrics_behind(state, patience_, cooldown_);
  }
  // A new scheduler goes through the metrics again. The rates that it sets on the way must not
  // stay.
  const auto rates =
      transformed(optimizer_->param_groups(), [](auto& group) { return group.options().get_lr(); });
  scheduler_ = make_();
  for (const float metric : metrics_) {
    scheduler_->step(metric);
  }
  for (size_t i = 0; i < rates.size(); ++i) {
    optimizer_->param_groups()[i].options().set_lr(rates[i]);
  }
}

}  // namespace samestep
