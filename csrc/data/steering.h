// Holds what the copies of a sampler share, and links it to the loaders prepared with them.
#pragma once

#include <vector>

#include "order/progress.h"

namespace samestep {

/// The seed, the epoch and the start position of an OrderSampler and all its copies.
struct Steering {
  /// A prepared loader that follows the sampler's set_epoch(), seek() and load().
  struct Follower {
    /// The loader's cursor. The pointer is weak, because the sampler may outlive the loader.
    std::weak_ptr<Progress> progress;
    /// Whether the loader takes its seed from the sampler. It does not if prepare() was given a
    /// seed, and loading the sampler must then leave the loader's seed alone.
    bool takes_seed = true;
  };

  /// Guards all other members.
  std::mutex mutex;
  uint64_t seed = 0;
  /// Whether the seed was chosen by the caller or loaded, and is not merely torch's default.
  bool explicit_seed = false;
  int64_t epoch = 0;
  /// The position at which reading the epoch begins.
  int64_t start = 0;
  std::vector<Follower> followers;

  /// Calls `steer(progress, takes_seed)` for each follower that is still alive. The caller
  /// must hold `mutex`.
  template <typename Steer>
  void for_followers(const Steer& steer) {
    for (const Follower& follower : followers) {
      if (const auto progress = follower.progress.lock()) {
        steer(*progress, follower.takes_seed);
      }
    }
  }
};

}  // namespace samestep
