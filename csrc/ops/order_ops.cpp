// Orders, keys and skipping, for the Python package.
#include "data/tensor_orders.h"
#include "ops/binding.h"
#include "order/identity.h"
#include "order/live_order.h"
#include "order/samples.h"

namespace samestep::ops {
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

/// Another order, since several loaders may share this one.
auto under_changes(const LiveOrder& live, Text changes) {
  auto changed = handle<LiveOrder>(live.order());
  changed->value.follow(History::parse(changes));
  return changed;
}

auto sequential(int64_t size) {
  return handle<LiveOrder>(sequential_order(size));
}

auto shuffled(int64_t size, bool replacement, std::optional<int64_t> num_samples, Text name) {
  return handle<LiveOrder>(
      random_order(size, {.replacement = replacement, .num_samples = num_samples, .order = name}));
}

auto in_blocks(int64_t size, bool replacement, std::optional<int64_t> num_samples,
               std::optional<int64_t> block_size, std::optional<int64_t> window_blocks) {
  RandomOrderOptions options{
      .replacement = replacement, .num_samples = num_samples, .order = "block"};
  options.block_size = block_size.value_or(options.block_size);
  options.window_blocks = window_blocks.value_or(options.window_blocks);
  return handle<LiveOrder>(random_order(size, options));
}

auto weighted(const at::Tensor& weights, int64_t num_samples, bool replacement) {
  return handle<LiveOrder>(weighted_order_of(weights, num_samples, replacement));
}

auto mixture(const at::Tensor& sizes, const at::Tensor& weights, int64_t num_samples,
             const std::optional<at::Tensor>& initial_sizes) {
  return handle<LiveOrder>(mixture_order(span_of<int64_t>(sizes), span_of<double>(weights),
                                         num_samples,
                                         span_of<int64_t>(initial_sizes.value_or(sizes))));
}

auto token_budget(const at::Tensor& lengths, int64_t max_tokens) {
  return handle<LiveOrder>(token_budget_order(span_of<int64_t>(lengths), max_tokens));
}

/// The keys of the `count` samples of the batch at `position`, and then the batch's own key.
Integers batch_keys(uint64_t seed, int64_t epoch, int64_t position, int64_t count, bool batched,
                    int64_t wrap) {
  const BatchKeys batch{
      .seed = seed, .epoch = epoch, .position = position, .batched = batched, .wrap = wrap};
  Integers keys;
  for (int64_t i = 0; i < count; ++i) {
    keys.push_back(to_python(batch.of_sample(i)));
  }
  keys.push_back(to_python(batch.of_batch()));
  return keys;
}

Integers sampled(const LiveOrder& order) {
  return sampled_indices(*order.order());
}

}  // namespace

void declare_orders() {
  static const auto declared =
      Class<LiveOrder>("_Order")
          .method("info", order_info)
          .method("read", read_spans, "seed", "epoch", "spans", "across")
          .method("spares", &LiveOrder::spares, "seed", "epoch", "position")
          .method("sampled_indices", sampled)
          .method("under_changes", under_changes, "changes");
}

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  declare_orders();
  define(lib, "_sequential(int size)", sequential, "_Order");
  define(lib, "_random(int size, bool replacement, int? num_samples, str order)", shuffled,
         "_Order");
  define(
      lib,
      "_block(int size, bool replacement, int? num_samples, int? block_size, int? window_blocks)",
      in_blocks, "_Order");
  define(lib, "_weighted(Tensor weights, int num_samples, bool replacement)", weighted, "_Order");
  define(lib, "_mixture(Tensor sizes, Tensor weights, int num_samples, Tensor? initial_sizes=None)",
         mixture, "_Order");
  define(lib, "_token_budget(Tensor lengths, int max_tokens)", token_budget, "_Order");

  define(lib, "_key(int purpose, int seed, int epoch, int position, int slot) -> int", make_key);
  define(
      lib,
      "_batch_keys(int seed, int epoch, int position, int count, bool batched, int wrap) -> int[]",
      batch_keys);

  define(lib, "_spare_positions(int seed, int epoch, int first, int size) -> int[]",
         spare_positions);
  define(lib, "_retries(int index, int key, int[] spares) -> int[]", retries);
  define(lib, "_spares_per_stretch() -> int", [] { return kSpares; });
  Class<Skips>("_Skips").method("note", &Skips::note, "epoch", "position", "size", "index", "cause",
                                "replay");
  define(lib, "_skips(float most, int ranks)", handle_of<Skips, double, int64_t>, "_Skips");
}

}  // namespace samestep::ops
