// The "mixture" order, which interleaves several sources so that each always has close
// to its share.
//
// The sources are the leaves of a Huffman tree over their weights. Of a node's first n draws,
// round(n x left / whole) go left, as in Bresenham's line algorithm. So the source of any draw is
// found by one walk down the tree, without making the earlier draws.
//
// A source's count is within 1.7 samples of its share. The rounding at each node errs by at most
// 1/2, which reaches the leaf scaled by its share of that node. Weights on a Huffman path grow at
// least as fast as the Fibonacci numbers, whose reciprocals sum to 3.36.
#include <samestep/order/order.h>

#include <queue>

#include "base/hash.h"
#include "order/permutation.h"
#include "order/pointwise.h"
#include "order/weights.h"

namespace samestep {
namespace {

constexpr std::string_view kWho = "MixtureSampler";

class MixtureOrder final : public Order {
 public:
  MixtureOrder(OrderInfo info, std::span<const int64_t> sizes, std::span<const double> weights,
               const Weights& summary)
      : Order(std::move(info)), starts_{0} {
    using Entry = std::pair<uint64_t, size_t>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
    for (size_t i = 0; i < sizes.size(); ++i) {
      starts_.push_back(starts_.back() + sizes[i]);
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

  std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
    // Draws are numbered on from one epoch to the next, so that a source is used up before any of
    // its samples repeats. The last draw's number must not overflow.
    in_range(kWho, "epoch", epoch, 0, (kMaxSize / info().size) - 1);
    return pointwise([=, this](int64_t position) {
      return index_of(seed, static_cast<uint64_t>((epoch * info().size) + position));
    });
  }

 private:
  struct Node {
    uint64_t weight = 0;
    size_t left = 0;
    size_t right = 0;
  };

  /// The dataset index of draw number `draw`.
  int64_t index_of(uint64_t seed, uint64_t draw) const {
    size_t at = root_;
    // On the way down, `draw` is the number of earlier draws that reached the node `at`.
    while (at >= starts_.size() - 1) {
      const Node& node = nodes_[at];
      const uint64_t left = nodes_[node.left].weight;
      const Uint128 scaled = (Uint128{draw} * left) + (node.weight / 2);
      const auto went_left = static_cast<uint64_t>(scaled / node.weight);
      // This draw goes left if counting it raises the rounded number of those that did.
      const bool goes_left = scaled + left >= Uint128{went_left + 1} * node.weight;
      draw = goes_left ? went_left : draw - went_left;
      at = goes_left ? node.left : node.right;
    }
    // A source gives out one permutation of its samples after another, each under its own key.
    const int64_t size = starts_[at + 1] - starts_[at];
    const auto turn = static_cast<int64_t>(draw);
    const uint64_t key = make_key(Purpose::Source, seed, turn / size, static_cast<int64_t>(at));
    return starts_[at] + Permutation(size, key)(turn % size);
  }

  /// The first dataset index of each source, and then the size of the whole dataset.
  std::vector<int64_t> starts_;
  /// One leaf for each source, and then the inner nodes.
  std::vector<Node> nodes_;
  size_t root_ = 0;
};

}  // namespace

std::shared_ptr<const Order> mixture_order(std::span<const int64_t> sizes,
                                           std::span<const double> weights, int64_t num_samples) {
  require(sizes.size() == weights.size(),
          "{}: each source needs one weight; got {} sizes and {} weights. Make them match.", kWho,
          sizes.size(), weights.size());
  const Weights summary(kWho, weights);
  int64_t total = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(sizes[i] != 0 || weights[i] == 0,
            "{}: source {} is empty, but has weight {}. Give it weight 0.", kWho, i, weights[i]);
    total += in_range(kWho, text("sizes[{}]", i), sizes[i], 0, kMaxSize - total);
  }
  OrderInfo info{.name = "mixture",
                 .size = in_range(kWho, "num_samples", num_samples, 1, kMaxSize),
                 .dataset_size = total,
                 .digest = absorb(summary.digest(), hash_bytes(sizes.data(), sizes.size_bytes()))};
  return std::make_shared<MixtureOrder>(std::move(info), sizes, weights, summary);
}

}  // namespace samestep
