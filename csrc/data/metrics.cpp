#include "data/metrics.h"

#include "base/error.h"
#include "distributed/agreement.h"

namespace samestep {

std::vector<int64_t> rows_to_keep(const Handed& handed, const Group& group,
                                  const std::vector<int64_t>& rows, const std::string& form) {
  // Before any collective, since a rank with fewer batches would not join the last one.
  require(
      handed.even || group.size() == 1,
      "gather_for_metrics: all {} ranks must get equally many batches, and in this pass they do "
      "not. Prepare the loader with even_batches on: its padding is dropped here.",
      group.size());
  std::vector<int64_t> kept;
  std::string problem;
  for (const int64_t count : rows) {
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
