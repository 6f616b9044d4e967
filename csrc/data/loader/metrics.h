// Decides which of a rank's rows gather_for_metrics() keeps, so that padding does not count towards
// a metric. The C++ and the Python loader both use it.
#pragma once

#include <samestep/distributed/group.h>

namespace samestep {

/// Describes the batch or step that a loader handed out last.
struct Handed {
  /// Its epoch, or -1 before the first batch.
  int64_t epoch = -1;
  /// The position at which the step starts, which is the same on all ranks.
  int64_t position = -1;
  /// The number of samples that this rank got, padding included.
  int64_t samples = 0;
  /// How many of those are not padding. The padding comes last.
  int64_t real = 0;
  /// Whether all ranks get equally many batches in this pass.
  bool even = true;
};

/// Collective. Returns how many leading rows to keep of each value that is to be gathered. `rows`
/// has the length of each value, or -1 for a scalar, and `form` describes the rest of their
/// structure, which must be equal on all ranks. A mistake on any rank throws
/// std::invalid_argument on all.
std::vector<int64_t> rows_to_keep(const Handed& handed, const Group& group,
                                  const std::vector<int64_t>& rows, const std::string& form);

}  // namespace samestep
