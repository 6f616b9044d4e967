// Orders, Progress and passes, for the Python package. The functions here only adapt arguments and
// results; csrc/order has the rules.
#include <samestep/data/loader/loader_base.h>

#include "data/loader/loader_agreement.h"
#include "data/tensor_orders.h"
#include "determinism/settings.h"
#include "ops/loader_fields.h"
#include "order/live_order.h"
#include "order/pass.h"
#include "train/checkpoint/resume.h"
#include "train/checkpoint/unsaved.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<Leg> = std::tuple(&Leg::seed, &Leg::epoch, &Leg::start);
template <>
inline constexpr auto kFields<Identity> =
    std::tuple(&Identity::order, &Identity::size, &Identity::digest, &Identity::data);
template <>
inline constexpr auto kFields<JournalVerdict> =
    std::tuple(&JournalVerdict::verified, &JournalVerdict::departed);
template <>
inline constexpr auto kFields<SampleDigests> =
    std::tuple(&SampleDigests::label, &SampleDigests::first, &SampleDigests::second);

namespace {

auto order_info(const LiveOrder& live) {
  const OrderInfo info = live.order()->info();
  return std::tuple(info.name, info.size, identity_of(info).digest, info.dataset_size,
                    info.batched);
}

/// Reads several batches in one call. Each row of `spans` is a position and a count. Returns all
/// their indices end to end, and where each row's indices end.
auto read_spans(LiveOrder& live, uint64_t seed, int64_t epoch, const at::Tensor& spans,
                bool across) {
  const auto rows = spans.accessor<int64_t, 2>();
  Integers indices;
  Integers ends;
  for (int64_t i = 0; i < rows.size(0); ++i) {
    indices = live.read(seed, epoch, rows[i][0], rows[i][1], across, std::move(indices));
    ends.push_back(std::ssize(indices));
  }
  return std::tuple(tensor_of(indices), ends);
}

/// Returns a new order, since several loaders may share `live`.
auto under_history(const LiveOrder& live, const History& history) {
  auto changed = handle<LiveOrder>(live.order());
  changed->value.follow(history);
  return changed;
}

auto under_changes(const LiveOrder& live, Text changes) {
  return under_history(live, History::parse(changes));
}

auto sequential(int64_t size) {
  return handle<LiveOrder>(sequential_order(size));
}

auto shuffled(int64_t size, bool replacement, std::optional<int64_t> num_samples, Text name,
              std::optional<int64_t> block_size, std::optional<int64_t> window_blocks) {
  RandomOrderOptions options{.replacement = replacement, .num_samples = num_samples, .order = name};
  options.block_size = block_size.value_or(options.block_size);
  options.window_blocks = window_blocks.value_or(options.window_blocks);
  return handle<LiveOrder>(random_order(size, options));
}

auto weighted(const at::Tensor& weights, int64_t num_samples, bool replacement) {
  return handle<LiveOrder>(weighted_order_of(weights, num_samples, replacement));
}

auto mixture(const at::Tensor& sizes, const at::Tensor& weights, int64_t num_samples,
             const at::Tensor& initial_sizes) {
  return handle<LiveOrder>(mixture_order(span_of<int64_t>(sizes), span_of<double>(weights),
                                         num_samples, span_of<int64_t>(initial_sizes)));
}

auto token_budget(const at::Tensor& lengths, int64_t max_tokens) {
  return handle<LiveOrder>(token_budget_order(span_of<int64_t>(lengths), max_tokens));
}

/// Collective. Records the new weights, and returns `order` under all changes so far.
auto set_weights(Progress& progress, const Group& group, const Handle<LiveOrder>& order,
                 const std::vector<double>& weights) {
  set_weights_together(progress, group, *order->value.order(), weights);
  return progress.with_history(
      [&](const History& all) { return under_history(order->value, all); });
}

/// Progress::lag(). A Cursor crosses without `ended`.
void lag(Progress& progress, std::optional<Cursor> trained, bool ended) {
  if (trained) {
    trained->ended = ended;
  }
  progress.lag(trained);
}

void note_saved(UnsavedLoaders& loaders, const Handle<Progress>& progress) {
  loaders.note_saved(progress->value);
}

void take_journal(Progress& progress, const Handle<Progress>& other) {
  progress.take_journal(other->value);
}

/// Collective. expect_journal() for one loader, which `repeats` the saved run or not. `shown`
/// is empty unless the checkpoint has been fetched from elsewhere.
void expect(Progress& progress, const Group& group, const JournalName& name, bool repeats,
            Text shown) {
  using Loaders = std::map<std::string, Progress*>;
  expect_journal(group, name.checkpoint, name.id,
                 repeats ? Loaders{{name.loader, &progress}} : Loaders(),
                 shown.empty() ? name.checkpoint.string() : shown);
}

/// The batch of a TensorDataset. `rows` has the bytes of int64 indices, which cross fastest.
Tensors select_batch(const Tensors& tables, Text rows) {
  Integers indices(rows.size() / sizeof(int64_t));
  rows.copy(reinterpret_cast<char*>(indices.data()), indices.size() * sizeof(int64_t));
  return transformed(tables, [&](auto& table) { return detail::select_rows(table, indices); });
}

/// Python keeps `progress` alive for as long as the pass.
auto open_pass(Progress& progress, const Layout& layout, bool steps, bool checks) {
  return handle<Pass>(progress, layout, steps, checks);
}

/// `libraries` has the versions of what else computes samples in Python.
std::string python_samples(Text libraries, const std::vector<SampleDigests>& samples) {
  return samples_text("python", sample_platform() + libraries, samples);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  define(lib, "_select_batch", select_batch, "tables", "rows");
  Class<LiveOrder>("_Order")
      .method("info", order_info)
      .method("read", read_spans, "seed", "epoch", "spans", "across")
      .method("spares", &LiveOrder::spares, "seed", "epoch", "first")
      .method("under_changes", under_changes, "changes")
      .method("sampled_indices", +[](LiveOrder& live) { return sampled_indices(*live.order()); });
  define(lib, "_sequential", sequential, "size");
  define(lib, "_random", shuffled, "size", "replacement", "num_samples", "order", "block_size",
         "window_blocks");
  define(lib, "_weighted", weighted, "weights", "num_samples", "replacement");
  define(lib, "_mixture", mixture, "sizes", "weights", "num_samples", "initial_sizes");
  define(lib, "_token_budget", token_budget, "lengths", "max_tokens");

  Class<Pass>("_Pass")
      .method("note_global_batch", &Pass::note_global_batch)
      .method("next_leg", &Pass::next_leg)
      .method("layout", &Pass::layout)
      .method("owns_cursor", &Pass::owns_cursor)
      .method("advance", &Pass::advance, "position", "ended", "size")
      .method("close", &Pass::close, "handed", "interrupted");
  Class<Progress>("_Progress")
      .method("seed", &Progress::seed)
      .method("cursor", &Progress::cursor)
      .method("next", &Progress::next)
      .method("shown", &Progress::shown)
      .method("set_sample_digests", &Progress::set_sample_digests, "samples")
      .method("state", &Progress::state, "identity")
      .method("open_pass", open_pass, "layout", "steps", "checks")
      .method("settle_seed", settle_implicit_seed, "group", "shuffler", "size")
      .method("lag", lag, "trained", "ended")
      .method("held", &Progress::held)
      .method("release", &Progress::release)
      .method("set_epoch", &Progress::set_epoch, "epoch")
      .method("seek", seek_together, "group", "epoch", "position", "size")
      .method("set_weights", set_weights, "group", "order", "weights")
      .method("set_global_batch", set_global_batch_together, "group", "rules", "size")
      .method("across", &Progress::across, "epoch", "position")
      .method("changes", &Progress::changes)
      .method("steered_batch", &Progress::steered_batch)
      .method("seed_after", &Progress::seed_after, "state")
      .method("check", &Progress::check, "state", "identity", "samples")
      .method("set_portable", &Progress::set_portable, "portable")
      .method("load", &Progress::load, "state", "global_batch")
      .method("begin_step", &Progress::begin_step, "start")
      .method("end_step", &Progress::end_step, "start")
      .method("take_back_step", &Progress::take_back_step, "back")
      .method("partial_step_warning", &Progress::partial_step_warning)
      .method("note_step", &Progress::note_step, "step", "slots")
      .method("begin_journal", &Progress::begin_journal, "name", "writes")
      .method("take_journal", take_journal, "other")
      .method("give_back_unused_step", &Progress::give_back_unused_step)
      .method("name_journal", &Progress::name_journal, "id")
      .method("expect_journal", expect, "group", "name", "repeats", "shown")
      .method("global_batch", &Progress::global_batch);
  Class<UnsavedLoaders>("_UnsavedLoaders")
      .method("note_saved", note_saved, "progress")
      .method("look", &UnsavedLoaders::look)
      .method("require_saved", &UnsavedLoaders::require_saved);
  define(lib, "_unsaved_loaders", handle_of<UnsavedLoaders>);
  define(lib, "_progress", handle_of<Progress, std::string, uint64_t, bool>, "order", "seed",
         "explicit_seed");

  define(lib, "_agree_on_options", agree_on_options, "rules", "group", "seed", "explicit_seed",
         "others");
  define(lib, "_agree_on_order", agree_on_order, "group", "state", "sample");
  define(lib, "_agree_on_samples", agree_on_samples, "group", "own", "refusal");
  define(lib, "_samples_text", python_samples, "libraries", "samples");
  define(lib, "_sample_seed", [] { return kSampleSeed; });
  define(lib, "_unrepeatable", unrepeatable, "what");
  define(lib, "_forget_shuffles", ImplicitSeed::forget_all);
  define(
      lib, "_describe_changes", [](Text all) { return History::parse(all).describe(); }, "changes");
  // Crossing does the work here: the state is parsed and checked on its way in, and written again
  // on its way out.
  define(lib, "_parse_state", [](State state) { return state; }, "state");
}

}  // namespace samestep::ops
