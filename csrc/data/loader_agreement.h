// Checks that all ranks prepare the same loader, and change it alike; otherwise they would silently
// repeat or skip samples. prepare() makes the first two calls, in C++ and in Python. They are apart
// because the second compares the order, which cannot be read until the first has settled the seed.
#pragma once

#include <fmt/ranges.h>
#include <samestep/data/state.h>

#include "base/error.h"
#include "base/hash.h"
#include "distributed/agreement.h"
#include "order/mixture_order.h"
#include "order/plan.h"
#include "order/progress.h"

namespace samestep {

/// Collective. Throws std::invalid_argument on all ranks unless they have the same `rules`, apart
/// from the rank, and the same `fields`, which hold any further options. Returns rank 0's seed for
/// all to use. Seeds are compared only if the caller chose them, because default seeds may well
/// differ between processes.
inline uint64_t agree_on_options(const ShardRules& rules, const Group& group, uint64_t seed,
                                 bool explicit_seed, Record fields) {
  fields.add("seed", explicit_seed ? std::to_string(seed) : "");
  fields.add("batch_size", rules.batched ? 1 : rules.batch_size).add("lanes", rules.lanes);
  fields.add("drop_last", rules.drop_last ? 1 : 0).add("even_batches", rules.even_batches ? 1 : 0);
  fields.add("split_batches", rules.split_batches ? 1 : 0);
  return std::stoull(agree(group, "prepare", fields, "Pass the same options on every rank.",
                           std::to_string(seed))[0]);
}

/// Collective. Throws std::invalid_argument on all ranks unless they have the same order and
/// cursor. `sample` is a digest of how the epoch starts. It is compared as well as the state,
/// because a user's own sampler or stream may depend on something that the state does not record.
inline void agree_on_order(const Group& group, const State& state, const std::string& sample) {
  Record fields;
  fields.add("size", state.size).add("order", state.order);
  fields.add("the token files", state.data);
  fields.add("epoch", state.epoch).add("position", state.position);
  fields.add(state.size < 0 ? "the stream's first rows or files"
                            : "the sampler's settings or first indices",
             state.digest + sample);
  agree(group, "prepare", fields,
        "Pass the same data on every rank, and seed any shuffle of your own alike.");
}

/// Collective. Throws std::invalid_argument on all ranks unless they are about to make the same
/// change, in the call `who`, at the same cursor and after the same earlier changes.
inline void agree_on_change(const Group& group, std::string_view who, const Progress& progress,
                            const std::string& change) {
  Record fields;
  fields.add("the change", change).add("epoch", progress.next().epoch);
  fields.add("position", progress.next().position);
  fields.add("the earlier changes", hex(hash_text(progress.changes())));
  agree(group, who, fields, "Make the same change, after the same step, on every rank.");
}

// The three functions below are collective. An argument that any rank refuses is an error on all.

/// Does the work of a loader's seek(), in an epoch of `size` positions or -1 if that is unknown.
inline void seek_together(const Group& group, Progress& progress, int64_t epoch, int64_t position,
                          int64_t size) {
  agree_on_change(group, "seek", progress, text("epoch {}, position {}", epoch, position));
  progress.jump(epoch, position, size);
}

inline void set_weights_together(const Group& group, Progress& progress, const Order& order,
                                 const std::vector<double>& weights) {
  agree_on_change(group, "set_weights", progress, fmt::format("{}", weights));
  progress.change(mix_change(order, weights));
}

inline void set_global_batch_together(const Group& group, Progress& progress,
                                      const ShardRules& rules, int64_t positions) {
  agree_on_change(group, "set_global_batch", progress, text("{}", positions));
  require(rules.lanes == 0,
          "set_global_batch: with lanes, a replay needs one global batch throughout an epoch. Pass "
          "another to steps() when an epoch begins.");
  resized(step_layout(rules, {}, 1), positions);
  progress.change({.kind = Change::Kind::Batch, .numbers = {positions}});
}

/// Collective. `digest` is that of the sample at position 0 on this rank, or empty if the rank
/// could not fetch it. Returns a warning, on every rank, if two ranks have different samples.
inline std::optional<std::string> compare_first_samples(const Group& group,
                                                        const std::string& digest) {
  std::vector<std::string> all = agree(group, "prepare", {}, "", digest);
  std::erase(all, "");
  if (std::ranges::adjacent_find(all, std::not_equal_to()) == all.end()) {
    return std::nullopt;
  }
  return "samestep: the ranks got different samples for one index and key. If each holds its own "
         "part of the data, it is sharded twice: most samples are never used, and the batches "
         "depend on the number of ranks. Give every rank the whole dataset, and seed any split or "
         "augmentation alike, or prepare with check off to accept this.";
}

}  // namespace samestep
