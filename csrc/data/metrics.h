// Which of a rank's rows count towards a metric.
#pragma once

#include <samestep/distributed/group.h>

namespace samestep {

/// The batch or step that a loader handed out last.
struct Handed {
  /// -1 before the first batch.
  int64_t epoch = -1;
  int64_t position = -1;
  int64_t samples = 0;
  /// The samples before the padding.
  int64_t real = 0;
  /// Whether all ranks get equally many batches in this pass.
  bool even = true;
};

/// Collective. `rows` has the length of each value to gather, -1 for a scalar, and `form` describes
/// the rest of their structure. Returns how many rows to keep of each, or throws on every rank.
std::vector<int64_t> rows_to_keep(const Handed& handed, const Group& group,
                                  const std::vector<int64_t>& rows, const std::string& form);

}  // namespace samestep
