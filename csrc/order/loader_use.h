// What has been done with each living loader. A Checkpointer reads that, to find a loader that
// feeds the run and that its checkpoints would lack; see train/checkpoint/unsaved.h.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/lifetime.h"

namespace samestep {

/// A loader's Progress owns this, and counts in it.
struct LoaderUse {
  /// How often it has handed out batches, a reducer has trained its steps, and its state was taken.
  std::atomic<int64_t> moves = 0;
  std::atomic<int64_t> trained = 0;
  std::atomic<int64_t> states = 0;
  /// The passes that have begun and not ended.
  std::atomic<int64_t> open_passes = 0;

  /// Returns a new one, which living() lists for as long as it lives.
  static std::shared_ptr<LoaderUse> make() {
    const Locked<All> all;
    std::erase_if(*all, [](const auto& use) { return use.expired(); });
    auto use = std::make_shared<LoaderUse>();
    all->push_back(use);
    return use;
  }

  static std::vector<std::shared_ptr<const LoaderUse>> living() {
    const Locked<All> all;
    std::vector<std::shared_ptr<const LoaderUse>> uses;
    for (const auto& listed : *all) {
      if (auto use = listed.lock()) {
        uses.push_back(std::move(use));
      }
    }
    return uses;
  }

 private:
  using All = std::vector<std::weak_ptr<const LoaderUse>>;
};

}  // namespace samestep
