// The rules of on_error="skip", which replaces a sample whose fetch fails.
//
// The replacement must come from the epoch's own order: any index of the dataset could be one that
// the sampler holds out. A worker does not have the order. So each stretch of positions has a few
// spare indices, which travel with its batches, and a sample's key chooses among those.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "order/key.h"

namespace samestep {

/// How many positions share their spares, and how many spares they have.
inline constexpr int64_t kSpares = 64;

/// The key of spare number `i` of the stretch that starts at `first`.
constexpr uint64_t spare_key(uint64_t seed, int64_t epoch, int64_t first, int64_t i) {
  return make_key(Purpose::Spare, seed, epoch, first, i);
}

/// The stretches that the `count` samples from `position` lie in. Each comes as its epoch, its
/// first position, and how many of those samples it has. `wrap` is as for wrapped().
std::vector<std::tuple<int64_t, int64_t, int64_t>> stretches(int64_t epoch, int64_t position,
                                                             int64_t count, int64_t wrap);

/// The positions whose indices are the spares of that stretch, in an epoch of `size` positions.
std::vector<int64_t> spare_positions(uint64_t seed, int64_t epoch, int64_t first, int64_t size);

/// The indices to try after the fetch of `index` has failed under `key`. The first is `index` once
/// more, since a fault that passes should not change the run. Then come the spares.
std::vector<int64_t> retries(int64_t index, uint64_t key, const std::vector<int64_t>& spares);

/// Counts the samples that one rank has skipped.
class Skips {
 public:
  /// Throws std::invalid_argument unless `most`, the share of an epoch that may be skipped, is from
  /// 0 to 1.
  Skips(double most, int64_t ranks);

  /// Notes a sample that was skipped in an epoch of `size` positions, and returns a warning unless
  /// there have been many. Throws std::runtime_error if the share is exceeded. A sample of a
  /// `replay` is not counted.
  std::optional<std::string> note(int64_t epoch, int64_t position, int64_t size,
                                  std::string_view index, std::string_view cause, bool replay);

 private:
  double most_;
  int64_t ranks_;
  int64_t epoch_ = -1;
  int64_t in_epoch_ = 0;
  int64_t total_ = 0;
  int64_t next_warning_ = 10;
};

}  // namespace samestep
