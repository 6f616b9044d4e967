#include "data/metrics.h"

#include "distributed/agreement.h"
#include "order/error.h"

namespace samestep {

std::vector<int64_t> rows_to_keep(const Peers& peers, const std::optional<Handed>& last,
                                  const std::vector<int64_t>& rows, const std::string& form) {
  const Handed handed = last.value_or(Handed{.epoch = -1, .position = -1});
  // Before any collective, since a rank with fewer batches would not join the last one.
  require(
      handed.even || peers.size == 1,
      "gather_for_metrics: all {} ranks must get equally many batches, and in this pass they do "
      "not. Prepare the loader with even_batches on: its padding is dropped here.",
      peers.size);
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
  const std::vector<Record> all =
      agree(peers, "gather_for_metrics", fields.add("_problem", problem),
            "Take the same batches, and gather the same, on every rank.");
  require(last.has_value(),
          "gather_for_metrics: the loader has handed out no batch yet. Call it inside the loop.");
  for (size_t rank = 0; rank < all.size(); ++rank) {
    require(all[rank].get("_problem").empty(),
            "gather_for_metrics: a padded batch needs one row for each sample; rank {} gave {}. "
            "Gather values for each sample, and reduce them afterwards.",
            rank, all[rank].get("_problem"));
  }
  return kept;
}

}  // namespace samestep
