// Lets a save in C++ find the step that it was called inside of, from a loss function or a hook.
// Such a save must record that step's start.
#pragma once

#include <c10/util/ScopeExit.h>

#include <functional>
#include <map>
#include <ranges>
#include <thread>

#include "determinism/guard/registry.h"
#include "order/progress.h"
#include "train/reduce/reduction.h"

namespace samestep {

/// The tensors of the live C++ reducers that check, and have as many ranks as `group`.
std::set<const c10::TensorImpl*> reduced_tensors(const Group& group);

/// Stands for a step of a C++ reducer, and keeps a guard on, for as long as that is under way.
class OpenStep : NotCopyable {
 public:
  /// `progress` is that of the step's loader, or null.
  OpenStep(Reduction& reduction, const Progress* progress)
      : reduction_(reduction), progress_(progress) {
    OpenSteps()->push_back(this);
  }

  ~OpenStep() { std::erase(*OpenSteps(), this); }

  /// The step of one of these loaders, or else the one that this thread is in, or else null.
  static OpenStep* find(const std::vector<const Progress*>& loaders) {
    // On a GPU, a hook of the backward pass runs on another thread. Its step is found by the
    // loader.
    for (const OpenSteps open; OpenStep* step : *open | std::views::reverse) {
      if (step->thread_ == std::this_thread::get_id() ||
          std::ranges::count(loaders, step->progress_) > 0) {
        return step;
      }
    }
    return nullptr;
  }

  /// Calls `save` while the models and generators are as they were when the step began: at once if
  /// Reduction::can_pause(), and else in end(). Of several saves to one path, the last is made.
  void save(const std::string& path, std::function<void()> save) {
    if (reduction_.can_pause()) {
      at_start(save);
    } else {
      saves_[path] = std::move(save);
    }
  }

  /// Whether any save waits for end().
  bool has_saves() const { return !saves_.empty(); }
  /// Makes the saves that were put off. Call it once the reduction has finished or been abandoned.
  void end() {
    for (const auto& [path, save] : std::exchange(saves_, {})) {
      at_start(save);
    }
    reduction_.forget_start();
  }

 private:
  using OpenSteps = Locked<std::vector<OpenStep*>>;

  void at_start(const std::function<void()>& work) {
    reduction_.show_start(true);
    const auto back = c10::make_scope_exit([&] { reduction_.show_start(false); });
    work();
  }

  TrainingGuard guard_;
  Reduction& reduction_;
  const Progress* progress_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::map<std::string, std::function<void()>> saves_;
};

}  // namespace samestep
