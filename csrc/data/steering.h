// What the copies of a sampler share.
#pragma once

#include <cstdint>
#include <mutex>

namespace samestep {

struct Steering {
  std::mutex mutex;
  uint64_t seed = 0;
  bool explicit_seed = false;
  int64_t epoch = 0;
  int64_t start = 0;
  /// Count the calls, so that a prepared loader can follow them.
  int64_t epochs_set = 0;
  int64_t seeks = 0;
};

}  // namespace samestep
