#include "order/plan.h"

#include <algorithm>

#include "base/error.h"

namespace samestep {
namespace {

// These limits keep a step's size, which is their product at most, well within 64 bits.
constexpr int64_t kMaxSlots = int64_t{1} << 20;
constexpr int64_t kMaxBatch = int64_t{1} << 40;

/// The checks that every kind of layout shares.
void check_rules(std::string_view who, const ShardRules& rules) {
  in_range(who, "batch_size", rules.batched ? 1 : rules.batch_size, 1, kMaxBatch);
  in_range(who, "num_processes", rules.ranks, 1, kMaxSlots);
  in_range(who, "process_index", rules.rank, 0, rules.ranks - 1);
  require(!rules.batched || !rules.split_batches,
          "{}: split_batches needs batches of one size; got a batch sampler whose sizes vary. "
          "Leave split_batches off, so that whole batches are dealt.",
          who);
  require(rules.lanes % rules.ranks == 0,
          "prepare: the number of ranks must divide lanes; got {0} ranks and {1} lanes. Use a "
          "number of ranks that divides {1}, or start a new run with lanes={2}.",
          rules.ranks, rules.lanes, ((rules.lanes / rules.ranks) + 1) * rules.ranks);
}

/// The positive multiples of `unit` on each side of `value`, such as "8 or 12", for an error to
/// offer as its remedy.
std::string multiples_near(int64_t value, int64_t unit) {
  const int64_t below = value / unit * unit;
  return below == 0 ? text("{}", unit) : text("{} or {}", below, below + unit);
}

}  // namespace

Layout batch_layout(std::string_view who, const ShardRules& rules) {
  check_rules(who, rules);
  if (rules.split_batches && rules.batch_size % rules.ranks != 0) {
    fail("{}: split_batches needs a batch_size that num_processes divides; got {} and {}. Use {}.",
         who, rules.batch_size, rules.ranks, multiples_near(rules.batch_size, rules.ranks));
  }
  const Tail undropped = rules.even_batches ? Tail::Pad : Tail::Keep;
  return {.batch_size = rules.batch_positions() / (rules.split_batches ? rules.ranks : 1),
          .slots = rules.ranks,
          .ranks = rules.ranks,
          .rank = rules.rank,
          .tail = rules.drop_last ? Tail::Drop : undropped};
}

Layout loader_layout(ShardRules rules) {
  rules.even_batches = rules.even_batches && rules.ranks > 1;
  return batch_layout("prepare", rules);
}

Layout step_layout(const ShardRules& rules, std::optional<int64_t> global_batch_size,
                   std::optional<int64_t> micro_batches) {
  check_rules("steps", rules);
  require(!rules.split_batches,
          "steps: split_batches would make the micro-batches depend on the number of ranks. "
          "Prepare the loader without it.");
  if (const int64_t size = global_batch_size.value_or(0); !micro_batches) {
    require(!rules.batched,
            "steps: a batch sampler has no global batch size; got {}. Call steps(micro_batches=S), "
            "or in C++ steps({{.micro_batches = S}}).",
            size);
    in_range("steps", "global_batch_size", size, 1, rules.batch_size * kMaxSlots);
    require(size % rules.batch_size == 0,
            "steps: global_batch_size must be a multiple of batch_size; got {} and {}. Use {}.",
            size, rules.batch_size, multiples_near(size, rules.batch_size));
    micro_batches = size / rules.batch_size;
  }
  const int64_t slots = in_range("steps", "micro_batches", *micro_batches, 1, kMaxSlots);
  if (rules.lanes > 0 && slots % rules.lanes != 0) {
    fail(
        "steps: lanes must divide the number of micro-batches; got {} lanes and {} "
        "micro-batches. Use a global_batch_size of {}.",
        rules.lanes, slots, ((slots / rules.lanes) + 1) * rules.lanes * rules.batch_size);
  }
  return {.batch_size = rules.batch_positions(),
          .slots = slots,
          .ranks = rules.ranks,
          .rank = rules.rank,
          .tail = rules.drop_last ? Tail::Drop : Tail::Keep};
}

Layout resized(Layout layout, std::optional<int64_t> positions) {
  if (positions) {
    in_range("set_global_batch", "the global batch", *positions, 1, layout.batch_size * kMaxSlots);
    require(*positions % layout.batch_size == 0,
            "set_global_batch: the global batch must be a multiple of batch_size; got {} and {}. "
            "Set it to {}, or use a batch_size that divides it.",
            *positions, layout.batch_size, multiples_near(*positions, layout.batch_size));
    layout.slots = *positions / layout.batch_size;
  }
  return layout;
}

SlotRange slots_of(int64_t slots, int64_t ranks, int64_t rank) {
  // Rounding up is what gives slot 0 to rank 0 when there are more ranks than slots.
  const auto edge = [&](int64_t r) { return ((r * slots) + ranks - 1) / ranks; };
  return {.begin = edge(rank), .end = edge(rank + 1)};
}

Share share_of(const Layout& layout, int64_t rank) {
  if (layout.interleaved) {
    return {.first = rank,
            .stride = layout.ranks,
            .count = (layout.slots - rank + layout.ranks - 1) / layout.ranks};
  }
  const SlotRange range = slots_of(layout.slots, layout.ranks, rank);
  return {.first = range.begin, .count = range.end - range.begin};
}

Plan::Plan(const Layout& layout, int64_t size, int64_t start)
    : layout_(layout),
      size_(in_range("prepare", "size", size, 0, kMaxSize)),
      start_(in_range("prepare", "position", start, 0, size)),
      steps_((size - start + (layout.tail == Tail::Drop ? 0 : layout.step_size() - 1)) /
             layout.step_size()) {}

int64_t Plan::steps_of(int64_t rank) const {
  const Share share = share_of(layout_, rank);
  if (steps_ == 0 || share.count == 0) {
    return 0;
  }
  const bool in_last = layout_.tail == Tail::Pad || layout_.tail == Tail::Across ||
                       position(steps_ - 1) + (share.first * layout_.batch_size) < size_;
  return in_last ? steps_ : steps_ - 1;
}

std::vector<Part> Plan::parts(int64_t step) const {
  std::vector<Part> parts;
  const Share share = share_of(layout_, layout_.rank);
  for (int64_t i = 0; i < share.count; ++i) {
    const int64_t slot = share.slot(i);
    const int64_t first = position(step) + (slot * layout_.batch_size);
    const int64_t real = layout_.tail == Tail::Across
                             ? layout_.batch_size
                             : std::clamp<int64_t>(size_ - first, 0, layout_.batch_size);
    const int64_t count = layout_.tail == Tail::Pad ? layout_.batch_size : real;
    if (count > 0) {
      parts.push_back({.slot = slot, .position = first, .count = count, .real = real});
    }
  }
  return parts;
}

int64_t replay_count(const Layout& layout, std::string_view who, int64_t size, int64_t position,
                     int64_t count) {
  if (layout.tail == Tail::Across) {
    size = kMaxSize;
  }
  const int64_t end = size + (layout.tail == Tail::Pad ? layout.step_size() - 1 : 0);
  require<std::out_of_range>(position >= 0 && position < end,
                             "{}: position must be from 0 to {}; got {}. "
                             "Pass a position within the epoch.",
                             who, end - 1, position);
  in_range(who, "count", count, 1, kMaxSize);
  // Padding is shown only to a request for a single batch, or one that starts in the padding. A
  // longer request asks for the order itself, and stops at its end.
  const bool one_batch = count <= layout.batch_size || position >= size;
  return std::min(count, (one_batch ? end : size) - position);
}

}  // namespace samestep
