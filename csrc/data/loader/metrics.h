// Decides which of a rank's rows gather_for_metrics() keeps, so that padding does not count towards
// a metric. The C++ and the Python loader both use it.
#pragma once

#include <samestep/distributed/group.h>

#include "base/error.h"
#include "distributed/agreement.h"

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
inline std::vector<int64_t> rows_to_keep(const Handed& handed, const Group& group,
                                         const std::vector<int64_t>& rows,
                                         const std::string& form) {
  // Check this before any collective. A rank with fewer batches would never join the gather for the
  // last step, and the other ranks would wait for it until the timeout.
  require(handed.even || group.size() == 1,
          "gather_for_metrics: all {} ranks must get equally many batches, and in this pass "
          "they do not. Prepare the loader with even_batches on: its padding is dropped here.",
          group.size());
  std::vector<int64_t> kept;
  std::string problem;
  for (const int64_t count : rows) {
    // A batch with no padding keeps all its rows, and one with only padding keeps none, so the rows
    // need not match the samples. A scalar, given as -1, counts as one row.
    if (handed.real == handed.samples || handed.real == 0) {
      kept.push_back(handed.real < handed.samples ? 0 : std::max(count, -count));
      continue;
    }
    if (count != handed.samples) {
      problem = text("{} for {} samples, {} of them padding",
                     count < 0 ? "a scalar" : text("{} rows", count), handed.samples,
                     handed.samples - handed.real);
    }
    kept.push_back(handed.real);
  }
  // Usually only one rank has the partly padded batch. It sends its problem to the others instead
  // of throwing at once, so that all ranks throw together and none is left waiting.
  Record fields;
  fields.add("epoch", handed.epoch).add("position", handed.position).add("the value's form", form);
  const std::vector<std::string> problems =
      agree(group, "gather_for_metrics", fields,
            "Take the same batches, and gather the same, on every rank.", problem);
  require(handed.epoch >= 0,
          "gather_for_metrics: the loader has handed out no batch yet. Call it inside the loop.");
  for (size_t rank = 0; rank < problems.size(); ++rank) {
    require(problems[rank].empty(),
            "gather_for_metrics: a padded batch needs one row for each sample; rank {} gave {}. "
            "Gather values for each sample, and reduce them afterwards.",
            rank, problems[rank]);
  }
  return kept;
}

}  // namespace samestep
