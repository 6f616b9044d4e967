// Orders, shard arithmetic, the cursor and states, for the Python package.
#include <ATen/ops/empty.h>

#include <mutex>

#include "data/packed_rows.h"
#include "data/state_check.h"
#include "data/tensor_orders.h"
#include "ops/translate.h"
#include "order/cursor.h"
#include "order/key.h"
#include "order/lanes.h"
#include "order/plan.h"

namespace samestep::ops {
namespace {

using Integers = std::vector<int64_t>;

at::Tensor tensor_of(const Integers& values) {
  at::Tensor out = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, out.data_ptr<int64_t>());
  return out;
}

/// `fields` are batch_size, ranks, rank, drop_last, even_batches, split_batches and batched.
ShardRules rules_of(const std::string& who, const Integers& fields) {
  return rules_for(who, fields.at(6) != 0,
                   {.batch_size = fields[0],
                    .ranks = fields[1],
                    .rank = fields[2],
                    .drop_last = fields[3] != 0,
                    .even_batches = fields[4] != 0,
                    .split_batches = fields[5] != 0});
}

/// A layout crosses to Python as batch_size, slots, ranks, rank and tail.
Layout layout_of(const Integers& fields) {
  return {.batch_size = fields.at(0),
          .slots = fields.at(1),
          .ranks = fields.at(2),
          .rank = fields.at(3),
          .tail = static_cast<Tail>(fields.at(4))};
}

Integers make_layout(const std::string& who, const Integers& fields,
                     std::optional<int64_t> global_batch_size,
                     std::optional<int64_t> micro_batches) {
  const ShardRules rules = rules_of(who, fields);
  if (micro_batches) {
    global_batch_size = global_batch_of(rules, *micro_batches);
  }
  const Layout layout =
      global_batch_size ? step_layout(rules, *global_batch_size) : batch_layout(who, rules);
  return {layout.batch_size, layout.slots, layout.ranks, layout.rank,
          static_cast<int64_t>(layout.tail)};
}

/// All steps, this rank's, and whether all ranks have equally many.
std::tuple<int64_t, int64_t, bool> count_steps(const Integers& layout, int64_t size,
                                               int64_t start) {
  const Plan plan(layout_of(layout), size, start);
  return {plan.steps(), plan.steps_of(plan.layout().rank), plan.even()};
}

/// Rows of position, end and number of parts for each step, and rows of slot, position, count and
/// real for each part.
std::tuple<at::Tensor, at::Tensor> plan_steps(const Integers& layout, int64_t size, int64_t start,
                                              int64_t first, int64_t count) {
  const Plan plan(layout_of(layout), size, start);
  Integers steps;
  Integers parts;
  for (int64_t step = first; step < std::min(plan.steps(), first + count); ++step) {
    const std::vector<Part> own = plan.parts(step);
    steps.insert(steps.end(), {plan.position(step), plan.end(step), std::ssize(own)});
    for (const Part& part : own) {
      parts.insert(parts.end(), {part.slot, part.position, part.count, part.real});
    }
  }
  return {tensor_of(steps).view({-1, 3}), tensor_of(parts).view({-1, 4})};
}

int64_t count_replay(const std::string& who, const Integers& layout, int64_t size, int64_t position,
                     int64_t count) {
  return replay_count(who, layout_of(layout), size, position, count);
}

/// This rank's slots in the step at `position`, and the lane of each.
std::tuple<Integers, Integers> lanes_at(const Integers& fields, int64_t lanes, bool steps,
                                        int64_t position) {
  const Layout layout = layout_of(fields);
  check_lanes(layout, lanes, steps);
  const Run run = run_of(layout.slots, layout.ranks, layout.rank);
  std::tuple<Integers, Integers> out;
  for (int64_t slot = run.begin; slot < run.end; ++slot) {
    std::get<0>(out).push_back(slot);
    std::get<1>(out).push_back(lane_of(layout, lanes, steps, position, slot));
  }
  return out;
}

int64_t key(int64_t purpose, int64_t seed, int64_t epoch, int64_t position, int64_t slot) {
  return static_cast<int64_t>(
      make_key(static_cast<Purpose>(purpose), static_cast<uint64_t>(seed), epoch, position, slot));
}

/// The keys of a batch's samples, and then the batch's own.
Integers batch_keys(int64_t seed, int64_t epoch, int64_t position, int64_t count, bool batched) {
  Integers keys;
  for (int64_t i = 0; i < count; ++i) {
    keys.push_back(
        static_cast<int64_t>(sample_key(static_cast<uint64_t>(seed), epoch, position, i, batched)));
  }
  keys.push_back(key(static_cast<int64_t>(Purpose::Batch), seed, epoch, position, 0));
  return keys;
}

struct OrderHandle : torch::CustomClassHolder {
  explicit OrderHandle(std::shared_ptr<const Order> made) : order(std::move(made)) {}

  /// name, size, dataset_size, the state's digest, and batched.
  std::tuple<std::string, int64_t, int64_t, std::string, bool> info() {
    const OrderInfo& info = order->info();
    return {info.name, info.size, info.dataset_size, identity_of(info, 0).digest, info.batched};
  }

  /// The indices of each row of `spans`, a position and a count, and how many each row has.
  std::tuple<at::Tensor, Integers> read(int64_t seed, int64_t epoch, const at::Tensor& spans) {
    const std::scoped_lock lock(mutex);
    if (!opened || opened_for != std::pair(seed, epoch)) {
      opened.reset();
      opened = order->open(static_cast<uint64_t>(seed), epoch);
      opened_for = {seed, epoch};
    }
    const auto rows = spans.accessor<int64_t, 2>();
    Integers indices;
    Integers widths;
    for (int64_t i = 0; i < rows.size(0); ++i) {
      const int64_t before = std::ssize(indices);
      append_indices(*opened, order->info().size, rows[i][0], rows[i][1], indices);
      widths.push_back(std::ssize(indices) - before);
    }
    return {tensor_of(indices), widths};
  }

  std::shared_ptr<const Order> order;
  std::mutex mutex;
  std::unique_ptr<EpochOrder> opened;
  std::pair<int64_t, int64_t> opened_for;
};

using OrderPointer = c10::intrusive_ptr<OrderHandle>;

OrderPointer sequential(int64_t size) {
  return c10::make_intrusive<OrderHandle>(sequential_order(size));
}

OrderPointer shuffled(int64_t size, bool replacement, std::optional<int64_t> num_samples,
                      std::string name) {
  return c10::make_intrusive<OrderHandle>(random_order(
      size, {.replacement = replacement, .num_samples = num_samples, .order = std::move(name)}));
}

OrderPointer weighted(const at::Tensor& weights, int64_t num_samples, bool replacement) {
  return c10::make_intrusive<OrderHandle>(weighted_order_of(weights, num_samples, replacement));
}

OrderPointer mixture(const at::Tensor& sizes, const at::Tensor& weights, int64_t num_samples) {
  return c10::make_intrusive<OrderHandle>(
      mixture_order(span_of<int64_t>(sizes), span_of<double>(weights), num_samples));
}

OrderPointer token_budget(const at::Tensor& lengths, int64_t max_tokens) {
  return c10::make_intrusive<OrderHandle>(
      token_budget_order(span_of<int64_t>(lengths), max_tokens));
}

/// A place crosses to Python as epoch, position and ended.
struct CursorHandle : torch::CustomClassHolder {
  using Fields = std::tuple<int64_t, int64_t, bool>;
  static Fields fields_of(const Place& place) { return {place.epoch, place.position, place.ended}; }

  Fields place() const { return fields_of(cursor.place()); }
  Fields next() const { return fields_of(cursor.next()); }
  bool begin_pass(bool rewind) { return cursor.begin_pass(rewind).has_value(); }
  void set_epoch(int64_t epoch) { cursor.set_epoch(epoch); }
  void move(int64_t epoch, int64_t position, bool ended, bool loaded) {
    const Place place{.epoch = epoch, .position = position, .ended = ended};
    loaded ? cursor.load(place) : cursor.advance(place);
  }

  Cursor cursor;
};

/// The state as its own JSON, if it is whole and, given `own`, belongs to that order.
std::string checked_state(const std::string& json, const std::optional<std::string>& own,
                          bool explicit_seed) {
  const State state = State::from_json(json);
  if (own) {
    check_state(state, State::from_json(*own), explicit_seed);
  }
  return state.to_json();
}

struct PackingHandle : torch::CustomClassHolder {
  explicit PackingHandle(PackingPlan made) : plan(std::move(made)) {}

  std::tuple<int64_t, int64_t> rows_and_tokens() const { return {plan.rows(), plan.tokens()}; }

  /// Rows of document, offset and length.
  at::Tensor segments(const Integers& rows) const {
    Integers out;
    for (const int64_t row : rows) {
      for (const Segment& segment : plan.row(row)) {
        out.insert(out.end(), {segment.document, segment.offset, segment.length});
      }
    }
    return tensor_of(out).view({-1, 3});
  }

  /// The document of the i-th segment starts at `starts[i]` in `tokens[which[i]]`.
  std::vector<at::Tensor> fill(const Integers& rows, const std::vector<at::Tensor>& tokens,
                               const at::Tensor& which, const at::Tensor& starts) const {
    size_t i = 0;
    return pack_rows(plan, rows, [&](const Segment& segment, int64_t* out) {
      const auto chunk = static_cast<size_t>(span_of<int64_t>(which)[i]);
      return copy_tokens(tokens.at(chunk), span_of<int64_t>(starts)[i++] + segment.offset,
                         segment.length, out);
    });
  }

  PackingPlan plan;
};

c10::intrusive_ptr<PackingHandle> packing(const at::Tensor& lengths, int64_t length,
                                          const std::string& strategy) {
  return c10::make_intrusive<PackingHandle>(
      PackingPlan(span_of<int64_t>(lengths), length, strategy));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, library) {
  library.class_<OrderHandle>("_Order")
      .def("info", &OrderHandle::info)
      .def("read", Translated<&OrderHandle::read>::call);
  library.class_<CursorHandle>("_Cursor")
      .def(torch::init<>())
      .def("place", &CursorHandle::place)
      .def("next", &CursorHandle::next)
      .def("begin_pass", &CursorHandle::begin_pass)
      .def("set_epoch", Translated<&CursorHandle::set_epoch>::call)
      .def("move", &CursorHandle::move);
  library.class_<PackingHandle>("_Packing")
      .def("rows_and_tokens", &PackingHandle::rows_and_tokens)
      .def("segments", Translated<&PackingHandle::segments>::call)
      .def("fill", Translated<&PackingHandle::fill>::call);
  define<sequential>(library, "_sequential");
  define<shuffled>(library, "_random");
  define<weighted>(library, "_weighted");
  define<mixture>(library, "_mixture");
  define<token_budget>(library, "_token_budget");
  define<packing>(library, "_packing");
  define<make_layout>(library, "_layout");
  define<count_steps>(library, "_count_steps");
  define<plan_steps>(library, "_plan_steps");
  define<count_replay>(library, "_count_replay");
  define<lanes_at>(library, "_lanes_at");
  define<key>(library, "_key");
  define<batch_keys>(library, "_batch_keys");
  define<checked_state>(library, "_checked_state");
  define<changed_setting>(library, "_changed_setting");
}

}  // namespace samestep::ops
