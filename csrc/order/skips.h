// The rules of on_error="skip", which replaces a sample whose fetch fails.
//
// The replacement must come from the epoch's own order: any index of the dataset could be one that
// the sampler holds out. A worker does not have the order. So each stretch of positions has a few
// spare indices, which travel with its batches, and a sample's key chooses among those.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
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
inline std::vector<std::tuple<int64_t, int64_t, int64_t>> stretches(int64_t epoch, int64_t position,
                                                                    int64_t count, int64_t wrap) {
  std::vector<std::tuple<int64_t, int64_t, int64_t>> found;
  for (int64_t i = 0; i < count; ++i) {
    const auto [own_epoch, own] = wrapped(epoch, position + i, wrap);
    if (i == 0 || own % kSpares == 0) {
      found.emplace_back(own_epoch, own - (own % kSpares), 0);
    }
    ++std::get<2>(found.back());
  }
  return found;
}

/// The positions whose indices are the spares of that stretch, in an epoch of `size` positions.
inline std::vector<int64_t> spare_positions(uint64_t seed, int64_t epoch, int64_t first,
                                            int64_t size) {
  std::vector<int64_t> positions(kSpares);
  for (int64_t i = 0; int64_t& position : positions) {
    position = static_cast<int64_t>(
        uniform_below(spare_key(seed, epoch, first, i++), static_cast<uint64_t>(size)));
  }
  return positions;
}

/// The indices to try after the fetch of `index` has failed under `key`. The first is `index` once
/// more, since a fault that passes should not change the run. Then come the spares.
inline std::vector<int64_t> retries(int64_t index, uint64_t key,
                                    const std::vector<int64_t>& spares) {
  std::vector<int64_t> all{index};
  const size_t first = uniform_below(key, spares.size());
  for (size_t i = 0; i < spares.size(); ++i) {
    all.push_back(spares[(first + i) % spares.size()]);
  }
  return all;
}

/// Counts the samples that one rank has skipped.
class Skips {
 public:
  /// Throws std::invalid_argument unless `most`, the share of an epoch that may be skipped, is from
  /// 0 to 1.
  Skips(double most, int64_t ranks) : most_(most), ranks_(ranks) {
    require(most >= 0 && most <= 1,
            "prepare: max_skipped must be a share from 0 to 1; got {}. Pass 0.05 for 5%.", most);
  }

  /// Notes a sample that was skipped in an epoch of `size` positions, and returns a warning unless
  /// there have been many. Throws std::runtime_error if the share is exceeded. A sample of a
  /// `replay` is not counted.
  std::optional<std::string> note(int64_t epoch, int64_t position, int64_t size,
                                  std::string_view index, std::string_view cause, bool replay) {
    const std::string what = text("dataset index {} at epoch {}, position {} failed: {}", index,
                                  epoch, position, printable(cause));
    std::string warning = text(
        "samestep: fetching {}. Another sample takes its place, on any number of ranks alike. A "
        "rerun or a replay has the same samples only while the same ones fail.",
        what);
    if (replay) {
      return warning;
    }
    in_epoch_ = std::exchange(epoch_, epoch) == epoch ? in_epoch_ + 1 : 1;
    // Ranks do not exchange their counts. Once a rank has skipped 100 samples, it assumes that each
    // other rank has too.
    const int64_t in_all = in_epoch_ * (in_epoch_ < 100 ? 1 : ranks_);
    require<std::runtime_error>(
        static_cast<double>(in_all) <= most_ * static_cast<double>(size),
        "samestep: about {} of the epoch's {} samples have failed, which is more than "
        "max_skipped={} "
        "allows. Repair the data, or raise that share. The last: fetching {}",
        in_all, size, most_, what);
    if (++total_ < next_warning_) {
      return total_ < 10 ? std::optional(warning) : std::nullopt;
    }
    next_warning_ *= 10;
    return text("{} This rank has skipped {} samples, and warns again at {}.", warning, total_,
                next_warning_);
  }

 private:
  double most_;
  int64_t ranks_;
  int64_t epoch_ = -1;
  int64_t in_epoch_ = 0;
  int64_t total_ = 0;
  int64_t next_warning_ = 10;
};

}  // namespace samestep
