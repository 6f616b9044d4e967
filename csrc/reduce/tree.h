// The fixed summation tree over a step's slots. A node is an aligned power-of-two block, cut off at
// the last slot, and its value is left + right. A slot with nothing in it changes no bit.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "order/plan.h"

namespace samestep {

inline bool are_siblings(SlotRange left, SlotRange right, int64_t slots) {
  const int64_t size = left.end - left.begin;
  return left.end == right.begin && std::has_single_bit(static_cast<uint64_t>(size)) &&
         left.begin % (2 * size) == 0 && right.end == std::min(right.begin + size, slots);
}

/// Takes nodes from left to right and keeps only the largest finished ones: at most 2 log2(slots).
template <typename Value>
class Tree {
 public:
  struct Node {
    SlotRange range;
    Value value;
  };

  explicit Tree(int64_t slots) : slots_(slots) {}

  /// Removes the nodes that `range` completes, nearest first, and widens `range` over them. The
  /// caller adds them up in that sequence and pushes the sum.
  std::vector<Value> take_siblings(SlotRange& range) {
    std::vector<Value> siblings;
    while (!nodes_.empty() && are_siblings(nodes_.back().range, range, slots_)) {
      range.begin = nodes_.back().range.begin;
      siblings.push_back(std::move(nodes_.back().value));
      nodes_.pop_back();
    }
    return siblings;
  }

  void push(SlotRange range, Value value) {
    nodes_.push_back({.range = range, .value = std::move(value)});
  }

  /// Both of those, with `plus(left, right)`.
  template <typename Plus>
  void add(SlotRange range, Value value, Plus plus) {
    for (auto&& left : take_siblings(range)) {
      value = plus(std::move(left), std::move(value));
    }
    push(range, std::move(value));
  }

  std::vector<Node>& nodes() { return nodes_; }

 private:
  int64_t slots_;
  std::vector<Node> nodes_;
};

}  // namespace samestep
