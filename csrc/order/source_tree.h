// Decides which source of a mixture each draw goes to.
//
// A draw is one position of the mixture. The sources are the leaves of a Huffman tree over their
// weights. Of a node's first n draws, round(n x left / whole) go left, as in Bresenham's line
// algorithm, where `left` is the weight of the left child and `whole` that of the node. With the
// weights 1 and 3, for example, draws 1, 5, 9 and so on go left. So the source of any draw is found
// by one walk down the tree, without making the earlier draws.
//
// A source's count is within 1.7 samples of its share. The rounding at each node errs by at most
// 1/2, which reaches the leaf scaled by its share of that node. Weights on a Huffman path grow at
// least as fast as the Fibonacci numbers, whose reciprocals sum to 3.36.
#pragma once

#include <queue>
#include <vector>

#include "order/weights.h"

namespace samestep {

/// Tells which source each draw goes to.
class SourceTree {
 public:
  SourceTree(std::string_view who, std::span<const double> weights) : leaves_(weights.size()) {
    const Weights summary(who, weights);
    using Entry = std::pair<uint64_t, size_t>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
    for (size_t i = 0; i < weights.size(); ++i) {
      // Shares become integers, so that the walk down the tree has no rounding error of its own.
      nodes_.push_back({.weight = static_cast<uint64_t>(summary.share(weights[i]) * 0x1p62)});
      if (nodes_.back().weight > 0) {
        lightest.emplace(nodes_.back().weight, i);
      }
    }
    while (lightest.size() > 1) {
      const Entry left = lightest.top();
      lightest.pop();
      const Entry right = lightest.top();
      lightest.pop();
      lightest.emplace(left.first + right.first, nodes_.size());
      nodes_.push_back(
          {.weight = left.first + right.first, .left = left.second, .right = right.second});
    }
    root_ = lightest.top().second;
  }

  /// The source of draw number `draw`, and how many earlier draws went to it.
  std::pair<size_t, int64_t> walk(uint64_t draw) const {
    size_t at = root_;
    // On the way down, `draw` is the number of earlier draws that reached the node `at`.
    while (at >= leaves_) {
      const Node& node = nodes_[at];
      const auto [went_left, goes_left] = split(node, draw);
      draw = goes_left ? went_left : draw - went_left;
      at = goes_left ? node.left : node.right;
    }
    return {at, static_cast<int64_t>(draw)};
  }

  /// Does walk() for `places.size()` consecutive draws from number `first`, but faster, since they
  /// share the divisions at each node. `places[i]` is any label for draw `first + i`, such as where
  /// its result belongs. `places` is overwritten.
  ///
  /// For each source that gets any of the draws, it calls `visit(source, earlier, labels)`.
  /// `earlier` is how many draws before `first` went to that source, and `labels` are those of its
  /// new draws, in sequence.
  template <typename Visit>
  void deal(uint64_t first, std::span<uint32_t> places, const Visit& visit) const {
    std::vector<uint32_t> scratch(places.size());
    deal(root_, first, places, scratch, visit);
  }

  /// How many of the first `draws` go to each source.
  std::vector<int64_t> counts(int64_t draws) const {
    std::vector<int64_t> reached(nodes_.size());
    reached[root_] = draws;
    for (size_t at = nodes_.size(); at-- > leaves_;) {
      const Node& node = nodes_[at];
      reached[node.left] =
          static_cast<int64_t>(split(node, static_cast<uint64_t>(reached[at])).first);
      reached[node.right] = reached[at] - reached[node.left];
    }
    reached.resize(leaves_);
    return reached;
  }

 private:
  struct Node {
    uint64_t weight = 0;
    size_t left = 0;
    size_t right = 0;
  };

  /// How many of the node's first `draws` go left, and whether the next one does.
  std::pair<uint64_t, bool> split(const Node& node, uint64_t draws) const {
    const uint64_t left = nodes_[node.left].weight;
    const Uint128 scaled = (Uint128{draws} * left) + (node.weight / 2);
    const auto went_left = static_cast<uint64_t>(scaled / node.weight);
    // A draw goes left if counting it raises the rounded number of those that did.
    return {went_left, scaled + left >= Uint128{went_left + 1} * node.weight};
  }

  /// Copies to `out` the labels of those draws in `places` that go to one side of a node. `out` has
  /// exactly the room for them. Each draw adds `step` to a sum that starts at `rest`, and goes to
  /// this side if the sum thereby reaches the next multiple of `whole`.
  static void pick(std::span<const uint32_t> places, uint64_t rest, uint64_t step, uint64_t whole,
                   std::span<uint32_t> out) {
    if (out.empty()) {
      return;
    }
    // Jump from one such draw to the next, which lies `stride` or `stride + 1` draws on. A jump of
    // `stride` adds `lag` less than `whole` to the sum. `spare` is how far the sum would be past
    // the next multiple after such a jump. If that is negative, it takes one more draw.
    const uint64_t stride = whole / step;
    const uint64_t lag = whole % step;
    uint64_t at = (whole - 1 - rest) / step;
    auto spare = static_cast<int64_t>(step - 1 - ((whole - 1 - rest) % step) - lag);
    for (uint32_t& place : out) {
      place = places[at];
      // All bits are set if the next draw is late. A branch would often be mispredicted.
      const int64_t late = spare >> 63;
      at += stride - static_cast<uint64_t>(late);
      spare = (spare - static_cast<int64_t>(lag)) + (static_cast<int64_t>(step) & late);
    }
  }

  template <typename Visit>
  // NOLINTNEXTLINE(misc-no-recursion): weights below 2^63 keep the tree under 100 levels.
  void deal(size_t at, uint64_t first, std::span<uint32_t> places, std::span<uint32_t> scratch,
            const Visit& visit) const {
    if (places.empty()) {
      return;
    }
    if (at < leaves_) {
      visit(at, static_cast<int64_t>(first), places);
      return;
    }
    const Node& node = nodes_[at];
    const uint64_t step = nodes_[node.left].weight;
    const uint64_t whole = node.weight;
    const uint64_t went_left = split(node, first).first;
    const size_t lefts = split(node, first + places.size()).first - went_left;
    // The remainder of the division in split(node, first). The products may wrap around, but the
    // true result is below `whole`, so it still comes out right.
    const uint64_t rest = (first * step) + (whole / 2) - (went_left * whole);
    pick(places, rest, step, whole, scratch.first(lefts));
    // The other draws go right. They are those at which a sum reaches a multiple of `whole` if it
    // starts at `whole - 1 - rest` and grows by the right child's weight.
    pick(places, whole - 1 - rest, whole - step, whole, scratch.subspan(lefts));
    // The labels are now in `scratch`, so the two buffers swap roles for the children.
    deal(node.left, went_left, scratch.first(lefts), places.first(lefts), visit);
    deal(node.right, first - went_left, scratch.subspan(lefts), places.subspan(lefts), visit);
  }

  size_t leaves_;
  /// One leaf for each source, and then the inner nodes, each after its children.
  std::vector<Node> nodes_;
  size_t root_ = 0;
};

}  // namespace samestep
