#include "train/reduce/open_step.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

namespace samestep {
using OpenSteps = Locked<std::vector<OpenStep*>>;

OpenStep::OpenStep(Reduction& reduction, const Progress* progress)
    : reduction_(reduction), progress_(progress) {
  OpenSteps()->push_back(this);
}

OpenStep::~OpenStep() {
  std::erase(*OpenSteps(), this);
}

OpenStep* OpenStep::find(const std::vector<const Progress*>& loaders) {
  // On a GPU, a hook of the backward pass runs on another thread. Its step is found by the loader.
  for (const OpenSteps open; OpenStep* step : *open | std::views::reverse) {
    if (step->thread_ == std::this_thread::get_id() ||
        std::ranges::count(loaders, step->progress_) > 0) {
      return step;
    }
  }
  return nullptr;
}

void OpenStep::save(const std::string& path, std::function<void()> save) {
  if (reduction_.can_pause()) {
    at_start(save);
  } else {
    saves_[path] = std::move(save);
  }
}

void OpenStep::end() {
  for (const auto& [path, save] : std::exchange(saves_, {})) {
    at_start(save);
  }
  reduction_.forget_start();
}

void OpenStep::at_start(const std::function<void()>& work) {
  reduction_.show_start(true);
  const auto back = c10::make_scope_exit([&] { reduction_.show_start(false); });
  work();
}

}  // namespace samestep
