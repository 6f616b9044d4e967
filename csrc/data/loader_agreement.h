// What the ranks of a prepared loader must agree on. prepare() makes both calls in each language:
// the second needs an order, and the order needs the seed that the first settles.
#pragma once

#include <samestep/data/state.h>

#include "distributed/agreement.h"
#include "order/plan.h"

namespace samestep {

/// Collective. Returns rank 0's seed. The seeds must be equal only where they are explicit.
/// `fields` holds further options that must be equal.
inline uint64_t agree_on_options(const ShardRules& rules, const Group& group, uint64_t seed,
                                 bool explicit_seed, Record fields) {
  fields.add("seed", explicit_seed ? std::to_string(seed) : "");
  fields.add("batch_size", rules.batched ? 1 : rules.batch_size).add("lanes", rules.lanes);
  fields.add("drop_last", rules.drop_last ? 1 : 0).add("even_batches", rules.even_batches ? 1 : 0);
  fields.add("split_batches", rules.split_batches ? 1 : 0);
  return std::stoull(agree(group, "prepare", fields, "Pass the same options on every rank.",
                           std::to_string(seed))[0]);
}

/// Collective. `sample` is a digest of how the epoch starts. It is compared besides the state,
/// because a sampler or a stream of the caller's own may depend on more than its state admits.
inline void agree_on_order(const Group& group, const State& state, const std::string& sample) {
  Record fields;
  fields.add("size", state.size).add("order", state.order);
  fields.add("epoch", state.epoch).add("position", state.position);
  fields.add(state.size < 0 ? "the stream's first rows or files"
                            : "the sampler's settings or first indices",
             state.digest + sample);
  agree(group, "prepare", fields,
        "Pass the same data on every rank, and seed any shuffle of your own alike.");
}

}  // namespace samestep
