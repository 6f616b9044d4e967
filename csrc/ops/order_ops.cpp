// Keys, shard arithmetic and skipping, for the Python package. None of these needs a loader.
#include "ops/loader_fields.h"
#include "order/skips.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<KeyUse> =
    std::tuple(&KeyUse::name, &KeyUse::purpose, &KeyUse::position, &KeyUse::slot);

namespace {

/// The keys of the `count` samples of the batch at `position`, and then the batch's own key.
auto batch_keys(uint64_t seed, int64_t epoch, int64_t position, int64_t count, bool batched,
                int64_t wrap) {
  const BatchKeys batch{
      .seed = seed, .epoch = epoch, .position = position, .batched = batched, .wrap = wrap};
  std::vector<uint64_t> keys(static_cast<size_t>(count) + 1, batch.of_batch());
  for (int64_t i = 0; i < count; ++i) {
    keys[static_cast<size_t>(i)] = batch.of_sample(i);
  }
  return keys;
}

uint64_t key_of(Purpose purpose, uint64_t seed, int64_t epoch, int64_t position, int64_t slot) {
  return make_key(purpose, seed, epoch, position, slot);
}

/// The number of steps from `start`, the number in which this rank has a part, and Plan::even().
auto count_steps(const Layout& layout, int64_t size, int64_t start) {
  const Plan plan(layout, size, start);
  return std::tuple(plan.steps(), plan.steps_of(layout.rank), plan.even());
}

/// Plans up to `count` steps from step `first` in one call, since each call from Python is costly.
/// Returns a table with a row for each step (position, end, number of parts), and one with a row
/// for each of those parts (slot, position, count, real).
auto plan_steps(const Layout& layout, int64_t size, int64_t start, int64_t first, int64_t count) {
  const Plan plan(layout, size, start);
  Integers steps;
  Integers parts;
  for (int64_t step = first; step < std::min(plan.steps(), first + count); ++step) {
    const std::vector<Part> own = plan.parts(step);
    steps.insert(steps.end(), {plan.position(step), plan.end(step), std::ssize(own)});
    for (const Part& part : own) {
      parts.insert(parts.end(), {part.slot, part.position, part.count, part.real});
    }
  }
  return std::tuple(tensor_of(steps).view({-1, 3}), tensor_of(parts).view({-1, 4}));
}

/// Each slot that this rank reads for the step at `position`, with the lane that fills it. A lane
/// stays with one rank, so that is a range of slots even if they are then dealt interleaved.
auto lanes_at(const Layout& layout, int64_t lanes, bool steps, int64_t position) {
  const SlotRange own = slots_of(layout.slots, layout.ranks, layout.rank);
  std::vector<std::tuple<int64_t, int64_t>> out;
  for (int64_t slot = own.begin; slot < own.end; ++slot) {
    out.emplace_back(slot, lane_of(layout, lanes, steps, position, slot));
  }
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  define(lib, "_key_uses", [] { return std::vector(kKeyUses.begin(), kKeyUses.end()); });
  define(lib, "_key", key_of, "purpose", "seed", "epoch", "position", "slot");
  define(lib, "_batch_keys", batch_keys, "seed", "epoch", "position", "count", "batched", "wrap");
  define(lib, "_wrapped", wrapped, "epoch", "position", "wrap");

  define(lib, "_batch_layout", batch_layout, "who", "rules");
  define(lib, "_loader_layout", loader_layout, "rules");
  define(lib, "_step_layout", step_layout, "rules", "global_batch_size", "micro_batches");
  define(lib, "_resized", resized, "layout", "positions");
  define(lib, "_count_steps", count_steps, "layout", "size", "start");
  define(lib, "_plan_steps", plan_steps, "layout", "size", "start", "first", "count");
  define(lib, "_replay_count", replay_count, "layout", "who", "size", "position", "count");
  define(lib, "_lanes_at", lanes_at, "layout", "lanes", "steps", "position");
  define(lib, "_across_with_set_epoch", [] { return kAcrossWithSetEpoch; });

  Class<Skips>("_Skips").method("note", &Skips::note, "epoch", "position", "size", "index", "cause",
                                "replay");
  define(lib, "_skips", handle_of<Skips, double, int64_t>, "most", "ranks");
  define(lib, "_stretches", stretches, "epoch", "position", "count", "wrap");
  define(lib, "_spare_positions", spare_positions, "seed", "epoch", "first", "size");
  define(lib, "_retries", retries, "index", "key", "spares");
}

}  // namespace samestep::ops
