// Checks that all ranks prepare the same loader, and change it alike; otherwise they would silently
// repeat or skip samples. prepare() makes the first two calls, in C++ and in Python. They are apart
// because the second compares the order, which cannot be read until the first has settled the seed.
#pragma once

#include "base/hash.h"
#include "distributed/agreement.h"
#include "order/mixture_order.h"
#include "order/plan.h"
#include "order/progress.h"
#include "order/samples.h"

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
  return gather_values(group, "prepare", seed, fields, "Pass the same options on every rank.")[0];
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
             state.digest + " " + sample);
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
  fields.add("the earlier changes",
             hex(progress.with_history([](const History& history) { return history.hash(); })));
  agree(group, who, fields, "Make the same change, after the same step, on every rank.");
}

// The three functions below are collective. An argument that any rank refuses is an error on all.

/// Does the work of a loader's seek(), in an epoch of `size` positions or -1 if that is unknown.
inline void seek_together(Progress& progress, const Group& group, int64_t epoch, int64_t position,
                          int64_t size) {
  agree_on_change(group, "seek", progress, text("epoch {}, position {}", epoch, position));
  progress.jump(epoch, position, size);
}

inline void set_weights_together(Progress& progress, const Group& group, const Order& order,
                                 const std::vector<double>& weights) {
  agree_on_change(group, "set_weights", progress, fmt::format("{}", weights));
  progress.change(mix_change(order, weights));
}

inline void set_global_batch_together(Progress& progress, const Group& group,
                                      const ShardRules& rules, int64_t positions) {
  agree_on_change(group, "set_global_batch", progress, text("{}", positions));
  require(rules.lanes == 0,
          "set_global_batch: with lanes, a replay needs one global batch throughout an epoch. Pass "
          "another to steps() when an epoch begins.");
  resized(step_layout(rules, {}, 1), positions);
  progress.change({.kind = Change::Kind::Batch, .numbers = {positions}});
}

/// Collective. Takes this rank's samples_text(), or else the `refusal` that its probe has ended in.
/// Returns rank 0's text, which the states of all ranks hold. Throws std::invalid_argument on all
/// ranks if any has a refusal, or if two on one kind of machine have different samples.
inline std::string agree_on_samples(const Group& group, const std::string& own,
                                    const std::string& refusal) {
  if (!refusal.empty()) {
    fail_together(group, "prepare", std::invalid_argument(refusal));
    throw std::invalid_argument(refusal);
  }
  const std::vector<std::string> all = agree(group, "prepare", {}, "", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const SampleDifference found = difference_of(all[0], all[rank]);
    require(
        found.differing == 0 || !found.one_machine,
        "prepare: ranks 0 and {} got different samples for one index and key. If each holds its "
        "own part of the data, it would be sharded twice, and most samples never used. Give "
        "every rank the whole dataset, and seed any split alike, or accept this with {}.",
        rank, kCheckOff);
  }
  return all[0];
}

/// Collective. Gives a shuffled loader without a seed its own; see order/implicit_seed.h.
inline void settle_implicit_seed(Progress& progress, const Group& group,
                                 const std::string& shuffler, int64_t size) {
  ImplicitSeed family(shuffler, size, progress.seed());
  family.set_count(gather_values(group, "prepare", family.count())[0]);
  progress.take_implicit_seed(std::move(family));
}

}  // namespace samestep
