// Finds what a run trains with, and its Checkpointer would not save. A resume would start that anew
// without a word, so the Checkpointer refuses before it writes a checkpoint that lacks it.
//
// Something that is not among the objects may still be saved by one of them, such as a class that
// holds the whole training state. So before it refuses, the Checkpointer takes the objects' states,
// and these rules look at what that has reached.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <set>

#include "base/error.h"
#include "order/progress.h"

namespace samestep {

/// Throws std::invalid_argument. `what` is such as "a loader".
[[noreturn]] inline void refuse_unsaved(const std::string& what) {
  fail(
      "Checkpointer: the run trains with {} that is not among its objects, so a resume would start "
      "that anew. Make it before the Checkpointer, and add it to the objects. The run then goes "
      "on from its newest checkpoint.",
      what);
}

/// Watches the loaders of the process, from one step of a run to the next.
class UnsavedLoaders {
 public:
  UnsavedLoaders() { look(); }

  /// Tells that the loader is among the objects.
  void note_saved(const Progress& progress) { saved_.insert(progress.use()); }

  /// Returns whether a loader has fed the run since the last call, and is not known to be saved.
  /// Then take the objects' states, and call require_saved(). A loader that is younger than the
  /// last call does not count, since a program may make one for each step, as from its rollouts.
  bool look() {
    const auto before = std::exchange(seen_, {});
    for (const Use& use : LoaderUse::living()) {
      seen_[use] = {.moves = use->moves, .trained = use->trained, .states = use->states};
    }
    const auto has_moved = [&](const Use& use) {
      return before.contains(use) && use->moves > before.at(use).moves;
    };
    const bool fed = std::ranges::any_of(saved_, has_moved);
    suspects_.clear();
    for (const auto& [use, now] : seen_) {
      // Without a reducer, the loader that feeds the run is the one in whose loop the step ends.
      if (has_moved(use) && !saved_.contains(use) &&
          (now.trained > before.at(use).trained || (!fed && use->open_passes > 0))) {
        suspects_.push_back(use);
      }
    }
    return !suspects_.empty();
  }

  /// Throws std::invalid_argument unless the state of each loader that look() has found was taken.
  void require_saved() {
    for (const Use& use : suspects_) {
      if (use->states == seen_.at(use).states) {
        refuse_unsaved("a loader");
      }
      saved_.insert(use);
    }
  }

 private:
  using Use = std::shared_ptr<const LoaderUse>;
  struct Counts {
    int64_t moves = 0;
    int64_t trained = 0;
    int64_t states = 0;
  };

  std::map<Use, Counts> seen_;
  std::set<Use> saved_;
  std::vector<Use> suspects_;
};

/// Describes the first of an optimizer's `parameters` that it trains and that would not be saved,
/// for refuse_unsaved(). `saved` are the tensors of the models among the objects. `held` are those
/// in the states of the caller's own objects, which may be copies, so only their shapes count.
inline std::optional<std::string> unsaved_parameter(const std::string& optimizer,
                                                    const std::vector<at::Tensor>& parameters,
                                                    const std::vector<at::Tensor>& saved,
                                                    const std::vector<at::Tensor>& held) {
  const auto memory_of = [](const at::Tensor& tensor) -> const void* {
    if (tensor.has_storage()) {
      return tensor.storage().unsafeGetStorageImpl();
    }
    return tensor.unsafeGetTensorImpl();
  };
  std::set<const void*> memory;
  for (const at::Tensor& tensor : saved) {
    memory.insert(memory_of(tensor));
  }
  std::set<std::vector<int64_t>> shapes;
  for (const at::Tensor& tensor : held) {
    shapes.insert(tensor.sizes().vec());
  }
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad() && !memory.contains(memory_of(parameter)) &&
        !shapes.contains(parameter.sizes().vec())) {
      return text("a model or a parameter (of shape ({}), in {})", joined(parameter.sizes(), ", "),
                  optimizer);
    }
  }
  return std::nullopt;
}

}  // namespace samestep
