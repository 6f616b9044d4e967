// Shard arithmetic and Progress, for the Python package. The functions here only adapt arguments
// and results; order/plan.h and order/progress.h have the rules.
#include "checkpoint/resume.h"
#include "data/loader_agreement.h"
#include "ops/binding.h"
#include "order/live_order.h"
#include "order/samples.h"
#include "runtime/settings.h"

namespace samestep::ops {
namespace {

auto for_shard(const ShardRules& rules, Text who) {
  return batch_layout(who, rules);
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

State state_of(const Progress& progress, Text order, int64_t size, Text digest, Text data) {
  return progress.state({.order = order, .size = size, .digest = digest, .data = data});
}

auto check_fit(const Progress& progress, const State& state, Text order, int64_t size, Text digest,
               Text data) {
  return progress.check(state, {.order = order, .size = size, .digest = digest, .data = data});
}

void seek(Progress& progress, int64_t position, int64_t size) {
  progress.seek(position, size);
}

void jump(Progress& progress, const Group& group, int64_t epoch, int64_t position, int64_t size) {
  seek_together(group, progress, epoch, position, size);
}

void set_weights(Progress& progress, const Group& group,
                 const c10::intrusive_ptr<Handle<LiveOrder>>& order,
                 const std::vector<double>& weights) {
  set_weights_together(group, progress, *order->value.order(), weights);
}

void set_global_batch(Progress& progress, const Group& group,
                      const c10::intrusive_ptr<Handle<ShardRules>>& rules, int64_t size) {
  set_global_batch_together(group, progress, rules->value, size);
}

auto follow(Progress& progress, int64_t leg, int64_t epoch, bool steps, int64_t position,
            bool ended) {
  return progress.follow({.id = leg, .epoch = epoch, .steps = steps},
                         {.epoch = epoch, .position = position, .ended = ended});
}

bool open_step(Progress& progress, int64_t epoch, int64_t position) {
  return progress.begin_step({.epoch = epoch, .position = position});
}

void end_step(Progress& progress, int64_t epoch, int64_t position) {
  progress.end_step({.epoch = epoch, .position = position});
}

auto note_step(Progress& progress, int64_t epoch, int64_t position, int64_t slots, double loss,
               uint64_t gradients) {
  const JournalVerdict verdict = progress.note_step(
      {.epoch = epoch, .position = position, .loss = loss, .gradients = gradients}, slots);
  return std::tuple(verdict.verified, verdict.departed);
}

void begin_journal(Progress& progress, Text path, uint64_t id, Text loader, bool writes) {
  progress.begin_journal({.checkpoint = path, .id = id, .loader = loader}, writes);
}

void take_journal(Progress& progress, const c10::intrusive_ptr<Handle<Progress>>& other) {
  progress.take_journal(other->value);
}

/// Collective. expect_journal() for one loader, which `repeats` the saved run or not.
void expect(Progress& progress, const Group& group, Text path, uint64_t id, Text loader,
            bool repeats) {
  using Loaders = std::map<std::string, Progress*>;
  expect_journal(group, path, id, repeats ? Loaders{{loader, &progress}} : Loaders());
}

/// The fields of a SampleDigests.
using SampleFields = std::tuple<std::string, std::optional<int64_t>, std::optional<int64_t>>;

/// `libraries` has the versions of what else computes samples in Python.
std::string python_samples(Text libraries, const std::vector<SampleFields>& fields) {
  std::vector<SampleDigests> samples;
  samples.reserve(fields.size());
  for (const auto& [label, first, second] : fields) {
    samples.push_back({.label = label, .first = first, .second = second});
  }
  return samples_text("python", sample_platform() + libraries, samples);
}

/// Another order, which is `order` under the changes of `progress`.
auto order_under(const Progress& progress, const c10::intrusive_ptr<Handle<LiveOrder>>& order) {
  auto changed = handle<LiveOrder>(order->value.order());
  progress.with_history([&](const History& history) { changed->value.follow(history); });
  return changed;
}

/// A negative epoch stands for no lag.
void lag(Progress& progress, int64_t epoch, int64_t position, bool ended, bool open) {
  const Cursor trained{.epoch = epoch, .position = position, .ended = ended, .open = open};
  progress.lag(epoch < 0 ? std::nullopt : std::optional(trained));
}

void settle_seed(Progress& progress, const Group& group, Text shuffler, int64_t size) {
  settle_implicit_seed(group, progress, shuffler, size);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  using Int = int64_t;
  declare_orders();
  Class<ShardRules>("_Rules")
      .method("batch_layout", for_shard, "who")
      .method("loader_layout", loader_layout)
      .method("step_layout", step_layout, "global_batch_size", "micro_batches")
      .method("agree", agree_on_options, "group", "seed", "explicit_seed", "others");
  define(lib,
         "_rules(int batch_size, int ranks, int rank, bool drop_last, bool even_batches, "
         "bool split_batches, bool batched, int lanes)",
         handle_of<ShardRules, Int, Int, Int, bool, bool, bool, bool, Int>, "_Rules");
  define(lib, "_agree_on_order(str group, str state, str sample) -> ()", agree_on_order);

  Class<Layout>("_Layout")
      .method("resized", resized, "positions")
      .method("count_steps", count_steps, "size", "start")
      .method("plan_steps", plan_steps, "size", "start", "first", "count")
      .method("empty_epoch", empty_epoch, "size")
      .method("count_replay", replay_count, "who", "size", "position", "count")
      .method("lanes_at", lanes_at, "lanes", "steps", "position");
  define(lib, "_layout(int batch_size, int slots, int ranks, int rank, int tail, bool interleaved)",
         handle_of<Layout, Int, Int, Int, Int, Tail, bool>, "_Layout");

  Class<Progress>("_Progress")
      .method("seed", &Progress::seed)
      .method("cursor", &Progress::cursor)
      .method("next", &Progress::next)
      .method("shown", &Progress::shown)
      .method("know_samples", &Progress::know_samples, "samples")
      .method("state", state_of, "order", "size", "digest", "data")
      .method("begin_pass", &Progress::begin_pass, "steps")
      .method("owns", &Progress::owns, "leg")
      .method("advance", &Progress::advance, "leg", "position", "ended")
      .method("follow", follow, "leg", "epoch", "steps", "position", "ended")
      .method("end_pass", &Progress::end_pass, "leg", "peeked", "interrupted")
      .method("open_pass", &Progress::open_pass)
      .method("leave_pass", &Progress::leave_pass, "number", "ended")
      .method("settle_seed", settle_seed, "group", "shuffler", "size")
      .method("order_under", order_under, "order")
      .method("lag", lag, "epoch", "position", "ended", "open")
      .method("held", &Progress::held)
      .method("release", &Progress::release)
      .method("set_epoch", &Progress::set_epoch, "epoch")
      .method("seek", seek, "position", "size")
      .method("advance_across", &Progress::advance_across, "leg", "position", "size")
      .method("jump", jump, "group", "epoch", "position", "size")
      .method("set_weights", set_weights, "group", "order", "weights")
      .method("set_global_batch", set_global_batch, "group", "rules", "size")
      .method("use_across", &Progress::use_across, "across")
      .method("across", &Progress::across, "epoch", "position")
      .method("changes", &Progress::changes)
      .method("steered_batch", &Progress::steered_batch)
      .method("seed_after", &Progress::seed_after, "state")
      .method("check", check_fit, "state", "order", "size", "digest", "data")
      .method("load", &Progress::load, "state", "global_batch")
      .method("begin_step", open_step, "epoch", "position")
      .method("end_step", end_step, "epoch", "position")
      .method("take_back_step", &Progress::take_back_step, "back")
      .method("half_step", &Progress::half_step)
      .method("note_step", note_step, "epoch", "position", "slots", "loss", "gradients")
      .method("begin_journal", begin_journal, "path", "id", "loader", "writes")
      .method("take_journal", take_journal, "other")
      .method("expect_journal", expect, "group", "path", "id", "loader", "repeats")
      .method("global_batch", &Progress::global_batch)
      .method("use_global_batch", &Progress::use_global_batch, "size");
  define(lib, "_progress(str order, int seed, bool explicit_seed)",
         handle_of<Progress, std::string, uint64_t, bool>, "_Progress");

  define(lib, "_describe_changes(str changes) -> str[]",
         [](Text changes) { return History::parse(changes).describe(); });
  define(lib, "_across_with_set_epoch() -> str", [] { return std::string(kAcrossWithSetEpoch); });
  define(lib, "_forget_shuffles() -> ()", forget_implicit_seeds);
  define(lib, "_unrepeatable(str what) -> str", unrepeatable);
  define(lib, "_agree_on_samples(str group, str own, str refusal) -> str", agree_on_samples);
  define(lib, "_samples_text(str libraries, (str, int?, int?)[] samples) -> str", python_samples);
  define(lib, "_sample_seed() -> int", [] { return kSampleSeed; });
  // Crossing does the work here: the state is parsed and checked on its way in, and written again
  // on its way out.
  define(lib, "_parse_state(str state) -> str", [](State state) { return state; });
}

}  // namespace samestep::ops
