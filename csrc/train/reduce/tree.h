// The fixed tree along which a step's slots are summed. Floating-point addition is not associative,
// so this tree is what makes the sum independent of the number of ranks.
//
// A node covers a range of slots whose length is a power of two and whose start is a multiple of
// that length, cut off at the last slot. Its value is left child + right child. An empty slot
// changes no bit of the sum.
#pragma once

#include <algorithm>
#include <bit>

#include "base/lists.h"
#include "order/plan.h"

namespace samestep {

/// Whether `left` and `right` are the two children of one node in the tree over `slots` slots.
inline bool are_siblings(SlotRange left, SlotRange right, int64_t slots) {
  const int64_t size = left.end - left.begin;
  return left.end == right.begin && std::has_single_bit(static_cast<uint64_t>(size)) &&
         left.begin % (2 * size) == 0 && right.end == std::min(right.begin + size, slots);
}

/// Sums a range of the tree. It takes nodes from left to right and joins siblings as soon as it has
/// both, so it holds at most 2 log2(slots) values at a time.
template <typename Value>
class Tree {
 public:
  struct Node {
    SlotRange range;
    Value value;
  };

  explicit Tree(int64_t slots) : slots_(slots) {}

  /// Prepares to add the node `range`. It removes that node's left sibling, then the left
  /// sibling of their parent, and so on for as long as they are held, and widens `range` to
  /// cover them. Returns their values in that sequence, in which the caller must add them before
  /// it calls push().
  std::vector<Value> take_siblings(SlotRange& range) {
    std::vector<Value> siblings;
    while (!nodes_.empty() && are_siblings(nodes_.back().range, range, slots_)) {
      range.begin = nodes_.back().range.begin;
      siblings.push_back(std::move(nodes_.back().value));
      nodes_.pop_back();
    }
    return siblings;
  }

  /// Stores a node whose siblings take_siblings() has removed.
  void push(SlotRange range, Value value) {
    nodes_.push_back({.range = range, .value = std::move(value)});
  }

  /// Adds a node in one call: it joins the node with its siblings by `plus(left, right)`.
  template <typename Plus>
  void add(SlotRange range, Value value, Plus plus) {
    for (auto&& left : take_siblings(range)) {
      value = plus(std::move(left), std::move(value));
    }
    push(range, std::move(value));
  }

  /// The nodes that are held, from left to right. Once all slots are added, only the root is left.
  std::vector<Node>& nodes() { return nodes_; }

 private:
  int64_t slots_;
  std::vector<Node> nodes_;
};

/// The slots of the nodes that are left once the slots `own` have been added as far as they can be.
inline std::vector<SlotRange> node_ranges(int64_t slots, SlotRange own) {
  Tree<bool> tree(slots);
  for (int64_t slot = own.begin; slot < own.end; ++slot) {
    tree.add({.begin = slot, .end = slot + 1}, true, std::logical_or<>());
  }
  return transformed(tree.nodes(), &Tree<bool>::Node::range);
}

}  // namespace samestep
