// What the copies of a sampler share, and how that reaches the loaders that were prepared with it.
#pragma once

#include <vector>

#include "order/progress.h"

namespace samestep {

struct Steering {
  /// A prepared loader that follows the sampler's set_epoch(), seek() and load().
  struct Follower {
    std::weak_ptr<Progress> progress;
    /// False for a loader that was given a seed of its own, so that the sampler's never counted.
    bool takes_seed = true;
  };

  /// Guards all other members.
  std::mutex mutex;
  uint64_t seed = 0;
  bool explicit_seed = false;
  int64_t epoch = 0;
  int64_t start = 0;
  std::vector<Follower> followers;

  /// Calls `steer(progress, takes_seed)` for each follower that is still alive.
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
