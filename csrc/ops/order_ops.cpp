// Orders, keys and packing, for the Python package.
#include "data/packed_rows.h"
#include "data/tensor_orders.h"
#include "ops/binding.h"
#include "order/epoch_reader.h"
#include "order/identity.h"
#include "order/key.h"

namespace samestep::ops {
namespace {

/// An order as Python holds it. It keeps the reader of the last epoch, so that each read does not
/// open that epoch again.
struct HeldOrder {
  explicit HeldOrder(std::shared_ptr<const Order> made) : order(std::move(made)) {}

  std::shared_ptr<const Order> order;
  std::mutex mutex;
  std::shared_ptr<EpochReader> reader;
};

auto order_info(const HeldOrder& held) {
  const OrderInfo& info = held.order->info();
  return std::tuple(info.name, info.size, identity_of(info).digest, info.dataset_size,
                    info.batched);
}

/// Reads several batches in one call. Each row of `spans` is a position and a count. Returns all
/// their indices end to end, and where each row's indices end.
auto read_spans(HeldOrder& held, uint64_t seed, int64_t epoch, const at::Tensor& spans) {
  const std::scoped_lock lock(held.mutex);
  const auto reader = EpochReader::reuse(held.reader, held.order, seed, epoch);
  const auto rows = spans.accessor<int64_t, 2>();
  Integers indices;
  Integers ends;
  for (int64_t i = 0; i < rows.size(0); ++i) {
    indices = reader->read(rows[i][0], rows[i][1], std::move(indices));
    ends.push_back(std::ssize(indices));
  }
  return std::tuple(tensor_of(indices), ends);
}

auto sequential(int64_t size) {
  return handle<HeldOrder>(sequential_order(size));
}

auto shuffled(int64_t size, bool replacement, std::optional<int64_t> num_samples, Text name) {
  return handle<HeldOrder>(
      random_order(size, {.replacement = replacement, .num_samples = num_samples, .order = name}));
}

auto weighted(const at::Tensor& weights, int64_t num_samples, bool replacement) {
  return handle<HeldOrder>(weighted_order_of(weights, num_samples, replacement));
}

auto mixture(const at::Tensor& sizes, const at::Tensor& weights, int64_t num_samples) {
  return handle<HeldOrder>(
      mixture_order(span_of<int64_t>(sizes), span_of<double>(weights), num_samples));
}

auto token_budget(const at::Tensor& lengths, int64_t max_tokens) {
  return handle<HeldOrder>(token_budget_order(span_of<int64_t>(lengths), max_tokens));
}

/// The keys of the `count` samples of the batch at `position`, and then the batch's own key.
Integers batch_keys(uint64_t seed, int64_t epoch, int64_t position, int64_t count, bool batched) {
  Integers keys;
  for (int64_t i = 0; i < count; ++i) {
    keys.push_back(to_python(sample_key(seed, epoch, position, i, batched)));
  }
  keys.push_back(to_python(make_key(Purpose::Batch, seed, epoch, position)));
  return keys;
}

auto packing(const at::Tensor& lengths, int64_t length, Text strategy) {
  return handle<PackingPlan>(span_of<int64_t>(lengths), length, strategy);
}

/// A table with the document, offset and length of each segment of these rows.
at::Tensor segments_of(const PackingPlan& plan, const Integers& rows) {
  Integers out;
  for (const int64_t row : rows) {
    for (const Segment& segment : plan.row(row)) {
      out.insert(out.end(), {segment.document, segment.offset, segment.length});
    }
  }
  return tensor_of(out).view({-1, 3});
}

/// Builds these rows from tokens that Python has fetched. With the segments numbered as in
/// segments_of(), the document of segment i starts at `tokens[which[i]][starts[i]]`.
Tensors fill_rows(const PackingPlan& plan, const Integers& rows, const Tensors& tokens,
                  const at::Tensor& which, const at::Tensor& starts) {
  size_t i = 0;
  return pack_rows(plan, rows, [&](const Segment& segment, int64_t* out) {
    const auto chunk = static_cast<size_t>(span_of<int64_t>(which)[i]);
    return copy_tokens(tokens.at(chunk), span_of<int64_t>(starts)[i++] + segment.offset,
                       segment.length, out);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<HeldOrder>("_Order")
      .method("info", order_info)
      .method("read", read_spans, "seed", "epoch", "spans");
  define(lib, "_sequential(int size)", sequential, "_Order");
  define(lib, "_random(int size, bool replacement, int? num_samples, str order)", shuffled,
         "_Order");
  define(lib, "_weighted(Tensor weights, int num_samples, bool replacement)", weighted, "_Order");
  define(lib, "_mixture(Tensor sizes, Tensor weights, int num_samples)", mixture, "_Order");
  define(lib, "_token_budget(Tensor lengths, int max_tokens)", token_budget, "_Order");

  define(lib, "_key(int purpose, int seed, int epoch, int position, int slot) -> int", make_key);
  define(lib, "_batch_keys(int seed, int epoch, int position, int count, bool batched) -> int[]",
         batch_keys);

  Class<PackingPlan>("_Packing")
      .method("rows", &PackingPlan::rows)
      .method("tokens", &PackingPlan::tokens)
      .method("segments", segments_of, "rows")
      .method("fill", fill_rows, "rows", "tokens", "which", "starts");
  define(lib, "_packing(Tensor lengths, int length, str strategy)", packing, "_Packing");
}

}  // namespace samestep::ops
