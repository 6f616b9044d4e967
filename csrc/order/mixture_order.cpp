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
//
// A change of weights starts a stage with a tree of its own. Each source goes on counting its turns
// where the last stage left off, so it repeats and skips nothing. The draws keep their numbers too:
// if they began again from 0, frequent changes would never get to a light source.
#include "order/mixture_order.h"

#include <numeric>
#include <queue>

#include "base/hash.h"
#include "order/permutation.h"
#include "order/pointwise.h"
#include "order/weights.h"

namespace samestep {
namespace {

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

  size_t leaves_;
  /// One leaf for each source, and then the inner nodes, each after its children.
  std::vector<Node> nodes_;
  size_t root_ = 0;
};

/// A source from the turn at which it got its present size. It gives out one permutation of its
/// samples after another, each under its own key. A source that has grown first shuffles its new
/// samples with those that it had not yet used.
struct Generation {
  int64_t size = 0;
  /// The generation before it and how many there were, the turn at which this one took over, and
  /// how many samples the one before had left.
  std::shared_ptr<const Generation> before = nullptr;
  int64_t number = 0;
  int64_t start = 0;
  int64_t unused = 0;

  int64_t catching_up() const { return before ? unused + size - before->size : 0; }

  /// How many samples are left at `turn` until any repeats.
  int64_t left_at(int64_t turn) const {
    const int64_t beyond = turn - start - catching_up();
    return beyond < 0 || size == 0 ? std::max<int64_t>(-beyond, 0) : size - (beyond % size);
  }

  int64_t sample(uint64_t seed, int64_t source, int64_t turn) const {
    const Generation* own = this;
    while (turn - own->start < own->catching_up()) {
      const uint64_t key = make_key(Purpose::Source, seed, -1, source, own->number);
      const int64_t pick = Permutation(own->catching_up(), key)(turn - own->start);
      if (pick >= own->unused) {
        return own->before->size + pick - own->unused;
      }
      turn = own->start + pick;
      own = own->before.get();
    }
    turn -= own->start + own->catching_up();
    const uint64_t key = make_key(Purpose::Source, seed, turn / own->size, source, own->number);
    return Permutation(own->size, key)(turn % own->size);
  }
};

/// The draws from `first` on, up to the next change.
struct Stage {
  Change change;
  int64_t first = 0;
  SourceTree tree;
  /// For each source, what to add to the tree's count to get its turn.
  std::vector<int64_t> offsets = {};
  std::vector<std::shared_ptr<const Generation>> sources = {};
};

/// Throws unless the change can be made to sources that now have the `present` sizes.
void check_sources(std::string_view who, const Change& change,
                   const std::vector<int64_t>& present) {
  const std::vector<int64_t>& sizes = change.numbers;
  require(sizes.size() == change.weights.size(),
          "{}: each source needs one weight; got {} sizes and {} weights. Make them match.", who,
          sizes.size(), change.weights.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(sizes[i] != 0 || change.weights[i] == 0,
            "{}: source {} is empty, but has weight {}. Give it weight 0.", who, i,
            change.weights[i]);
    const int64_t now = i < present.size() ? present[i] : -1;
    require(sizes[i] >= 0 && sizes[i] <= now,
            "{}: the run has drawn from {} samples of source {}, and the sampler has {}. A source "
            "cannot shrink or go: keep it, and give it weight 0.",
            who, sizes[i], i, std::max<int64_t>(now, 0));
  }
}

class MixtureOrder final : public Order {
 public:
  MixtureOrder(OrderInfo info, std::span<const int64_t> sizes, Change initial)
      : Order(std::move(info)), sizes_(sizes.begin(), sizes.end()), starts_(sizes.size()) {
    std::exclusive_scan(sizes.begin(), sizes.end(), starts_.begin(), int64_t{0});
    add_stage("MixtureSampler", std::move(initial));
  }

  const std::vector<int64_t>& sizes() const { return sizes_; }

  std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
    return pointwise([seed, first = draw_at("MixtureSampler", epoch, 0), this](int64_t position) {
      const Stage& stage = stage_of(first + position);
      const auto [source, count] = stage.tree.walk(static_cast<uint64_t>(first + position));
      return starts_[source] + stage.sources[source]->sample(seed, static_cast<int64_t>(source),
                                                             count + stage.offsets[source]);
    });
  }

  int64_t random_index(uint64_t key, int64_t epoch, int64_t position) const {
    const Stage& stage = stage_of(draw_at("MixtureSampler", epoch, position));
    const size_t source = stage.tree.walk(key >> 2).first;
    const auto size = static_cast<uint64_t>(stage.sources[source]->size);
    return starts_[source] + static_cast<int64_t>(uniform_below(key, size));
  }

  /// Makes the stages follow `history`. Those that already do are kept, as they cost time to make.
  void follow(const History& history) {
    size_t count = 1;
    for (const Change& change : history.changes()) {
      if (change.kind == Change::Kind::Mix) {
        if (count == stages_.size() || stages_[count]->change != change) {
          stages_.resize(count);
          add_stage("load_state_dict", change);
        }
        ++count;
      }
    }
    stages_.resize(count);
  }

 private:
  /// Draws are numbered on from one epoch to the next, so that a source is used up before any of
  /// its samples repeats. The last draw's number must not overflow.
  int64_t draw_at(std::string_view who, int64_t epoch, int64_t position) const {
    return (in_range(who, "epoch", epoch, 0, (kMaxSize / info().size) - 1) * info().size) +
           position;
  }

  const Stage& stage_of(int64_t draw) const {
    return **(std::ranges::upper_bound(stages_, draw, {}, &Stage::first) - 1);
  }

  void add_stage(std::string_view who, Change change) {
    check_sources(who, change, sizes_);
    const int64_t first = draw_at(
        who, change.epoch, in_range(who, "a change's position", change.position, 0, info().size));
    const Stage* last = stages_.empty() ? nullptr : stages_.back().get();
    const std::vector<int64_t> counts =
        last != nullptr ? last->tree.counts(first) : std::vector<int64_t>();
    if (last != nullptr) {
      require(first >= last->first, "{}: the changes of weights are out of sequence.", who);
      check_sources(who, last->change, change.numbers);
    }
    Stage stage{.change = {}, .first = first, .tree = SourceTree(who, change.weights)};
    stage.offsets = stage.tree.counts(first);
    for (size_t i = 0; i < change.numbers.size(); ++i) {
      const int64_t turn = i < counts.size() ? counts[i] + last->offsets[i] : 0;
      auto source = i < counts.size() ? last->sources[i] : nullptr;
      if (!source || source->size != change.numbers[i]) {
        source =
            std::make_shared<Generation>(Generation{.size = change.numbers[i],
                                                    .before = source,
                                                    .number = source ? source->number + 1 : 0,
                                                    .start = turn,
                                                    .unused = source ? source->left_at(turn) : 0});
      }
      stage.offsets[i] = turn - stage.offsets[i];
      stage.sources.push_back(std::move(source));
    }
    stage.change = std::move(change);
    stages_.push_back(std::make_shared<Stage>(std::move(stage)));
  }

  /// The present size of each source, and its first index in the dataset.
  std::vector<int64_t> sizes_;
  std::vector<int64_t> starts_;
  std::vector<std::shared_ptr<const Stage>> stages_;
};

}  // namespace

std::shared_ptr<const Order> mixture_order(std::span<const int64_t> sizes,
                                           std::span<const double> weights, int64_t num_samples) {
  return mixture_order(sizes, weights, num_samples, sizes);
}

std::shared_ptr<const Order> mixture_order(std::span<const int64_t> sizes,
                                           std::span<const double> weights, int64_t num_samples,
                                           std::span<const int64_t> initial_sizes) {
  constexpr std::string_view kWho = "MixtureSampler";
  int64_t total = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    total += in_range(kWho, text("sizes[{}]", i), sizes[i], 0, kMaxSize - total);
  }
  const uint64_t initial = hash_bytes(initial_sizes.data(), initial_sizes.size_bytes());
  OrderInfo info{.name = "mixture",
                 .size = in_range(kWho, "num_samples", num_samples, 1, kMaxSize),
                 .dataset_size = total,
                 .digest = absorb(Weights(kWho, weights).digest(), initial)};
  return std::make_shared<MixtureOrder>(
      std::move(info), sizes,
      Change{.kind = Change::Kind::Mix,
             .numbers = {initial_sizes.begin(), initial_sizes.end()},
             .weights = {weights.begin(), weights.end()}});
}

std::shared_ptr<const Order> remixed(const std::shared_ptr<const Order>& order,
                                     const History& history) {
  const auto* mixture = dynamic_cast<const MixtureOrder*>(order.get());
  if (mixture == nullptr) {
    return order;
  }
  const auto copy = std::make_shared<MixtureOrder>(*mixture);
  copy->follow(history);
  return copy;
}

Change mix_change(const Order& order, std::vector<double> weights) {
  const auto* mixture = dynamic_cast<const MixtureOrder*>(&order);
  if (mixture == nullptr) {
    fail(
        R"(set_weights: the loader's order must be "mixture"; got "{}". Give it a MixtureSampler.)",
        order.info().name);
  }
  // Adding 0 turns -0 into 0, which is how a state writes it.
  std::ranges::for_each(weights, [](double& weight) { weight += 0.0; });
  Change change{
      .kind = Change::Kind::Mix, .numbers = mixture->sizes(), .weights = std::move(weights)};
  check_sources("set_weights", change, mixture->sizes());
  const SourceTree checked("set_weights", change.weights);
  return change;
}

std::optional<int64_t> draw_from_mixture(const Order& order, uint64_t key, int64_t epoch,
                                         int64_t position) {
  const auto* mixture = dynamic_cast<const MixtureOrder*>(&order);
  return mixture == nullptr ? std::nullopt
                            : std::optional(mixture->random_index(key, epoch, position));
}

}  // namespace samestep
