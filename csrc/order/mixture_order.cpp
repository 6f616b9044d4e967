// The "mixture" order, which interleaves several sources so that each always has close
// to its share.
//
// A change of weights starts a stage with a tree of its own. Each source goes on counting its turns
// where the last stage left off, so it repeats and skips nothing. The draws keep their numbers too:
// if they began again from 0, frequent changes would never get to a light source.
#include "order/mixture_order.h"

#include <numeric>
#include <ranges>

#include "base/hash.h"
#include "order/permutation.h"
#include "order/source_tree.h"
#include "order/weights.h"

namespace samestep {
namespace {

/// A source's turn is the number of draws that have gone to it. A generation is the source from the
/// turn at which it got its present size. It gives out one permutation of its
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
  int64_t our_epoch(int64_t turn) const {
    const int64_t beyond = turn - start - catching_up();
    return beyond < 0 || size == 0 ? std::max<int64_t>(-beyond, 0) : size - (beyond % size);
  }

  /// Where the sample of `turn` comes from, unless the source is catching up then.
  std::optional<Permutation::Query> query(uint64_t seed, int64_t source, int64_t turn) const {
    turn -= start + catching_up();
    if (turn < 0) {
      return std::nullopt;
    }
    return Permutation::Query{.size = size,
                              .key = make_key(Purpose::Source, seed, turn / size, source, number),
                              .position = turn % size};
  }

  int64_t sample(uint64_t seed, int64_t source, int64_t turn) const {
    for (const Generation* own = this;; own = own->before.get()) {
      if (const auto plain = own->query(seed, source, turn)) {
        return Permutation(plain->size, plain->key)(plain->position);
      }
      const uint64_t key = make_key(Purpose::Source, seed, -1, source, own->number);
      const int64_t pick = Permutation(own->catching_up(), key)(turn - own->start);
      if (pick >= own->unused) {
        return own->before->size + pick - own->unused;
      }
      turn = own->start + pick;
    }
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
  /// History::hash() up to its change.
  uint64_t mark = 0;
};

/// A list of stages. Each change copies the order, so copies share all but the last few.
class Stages {
 public:
  size_t size() const { return (full_.size() * kChunk) + rest_.size(); }
  const Stage& operator[](size_t i) const {
    return *(i / kChunk < full_.size() ? *full_[i / kChunk] : rest_)[i % kChunk];
  }

  /// The number of the stage that has this draw.
  size_t find(int64_t draw) const {
    const auto all = std::views::iota(size_t{0}, size());
    const auto started = [&](size_t i) { return (*this)[i].first <= draw; };
    return static_cast<size_t>(std::ranges::partition_point(all, started) - all.begin()) - 1;
  }

  void add(Stage stage) {
    rest_.push_back(std::make_shared<Stage>(std::move(stage)));
    if (rest_.size() == kChunk) {
      full_.push_back(std::make_shared<Chunk>(std::exchange(rest_, {})));
    }
  }

  void keep_first(size_t count) {
    if (count / kChunk < full_.size()) {
      rest_ = *full_[count / kChunk];
      full_.resize(count / kChunk);
    }
    rest_.resize(count % kChunk);
  }

 private:
  static constexpr size_t kChunk = 256;
  using Chunk = std::vector<std::shared_ptr<const Stage>>;

  std::vector<std::shared_ptr<const Chunk>> full_;
  Chunk rest_;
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
    add_stage("MixtureSampler", std::move(initial), 0);
  }

  const std::vector<int64_t>& sizes() const { return sizes_; }

  std::vector<std::pair<int64_t, int64_t>> first_sources() const {
    std::vector<std::pair<int64_t, int64_t>> sources;
    for (const int64_t size : stages_[0].change.numbers) {
      sources.emplace_back(starts_[sources.size()], size);
    }
    return sources;
  }

  std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
    return std::make_unique<Epoch>(*this, seed, draw_at("MixtureSampler", epoch, 0));
  }

  int64_t random_index(uint64_t key, int64_t epoch, int64_t position) const {
    const Stage& stage = stages_[stages_.find(draw_at("MixtureSampler", epoch, position))];
    const size_t source = stage.tree.walk(key >> 2).first;
    const auto size = static_cast<uint64_t>(stage.sources[source]->size);
    return starts_[source] + static_cast<int64_t>(uniform_below(key, size));
  }

  /// Makes the stages follow `history`. Those that already do are kept, as they cost time to make.
  void follow(const History& history) {
    const std::vector<size_t>& mixes = history.of_kind(Change::Kind::Mix);
    size_t kept = std::min(stages_.size() - 1, mixes.size());
    while (kept > 0 && stages_[kept].mark != history.hash(mixes[kept - 1] + 1)) {
      --kept;
    }
    stages_.keep_first(kept + 1);
    for (const size_t i : mixes | std::views::drop(kept)) {
      add_stage("load_state_dict", history.changes()[i], history.hash(i + 1));
    }
  }

 private:
  /// Computes a stretch of draws at a time, and keeps it. In a long one, many draws share each node
  /// of the tree and each source's key.
  class Epoch final : public EpochOrder {
   public:
    Epoch(const MixtureOrder& order, uint64_t seed, int64_t first_draw)
        : order_(order), seed_(seed), first_draw_(first_draw) {}

    void fill(int64_t start, int64_t count, int64_t* out) override {
      const bool follows_on = start == std::exchange(next_, start + count);
      for (const int64_t end = start + count; start < end;) {
        if (start < held_from_ || start >= held_from_ + std::ssize(held_)) {
          // Only a reader that takes every position gains from a stretch beyond what it asks for.
          const int64_t wanted = follows_on && start > 0 ? 2 * start : 0;
          compute(start, std::min(std::max(wanted, end - start), order_.info().size - start));
        }
        const int64_t taken = std::min(end, held_from_ + std::ssize(held_)) - start;
        out = std::copy_n(held_.begin() + (start - held_from_), taken, out);
        start += taken;
      }
    }

   private:
    static constexpr int64_t kStretch = 131072;

    /// Holds up to `count` positions from `start`, as far as they lie in one stage.
    void compute(int64_t start, int64_t count) {
      const int64_t draw = first_draw_ + start;
      const Stages& stages = order_.stages_;
      const size_t next = stages.find(draw) + 1;
      const Stage& stage = stages[next - 1];
      count =
          std::min({count, kStretch, next == stages.size() ? count : stages[next].first - draw});
      held_from_ = start;
      held_.resize(static_cast<size_t>(count));
      places_.resize(held_.size());
      std::iota(places_.begin(), places_.end(), 0U);
      Permutation::Batch batch;
      const auto visit = [&](size_t source, int64_t earlier, std::span<const uint32_t> places) {
        const Generation& own = *stage.sources[source];
        const auto number = static_cast<int64_t>(source);
        const int64_t offset = order_.starts_[source];
        for (int64_t turn = earlier + stage.offsets[source]; !places.empty();) {
          int64_t taken = 1;
          if (const auto query = own.query(seed_, number, turn)) {
            taken = std::min(std::ssize(places), query->size - query->position);
            batch.add(*query, offset, places.first(static_cast<size_t>(taken)), held_.data());
          } else {
            held_[places[0]] = offset + own.sample(seed_, number, turn);
          }
          turn += taken;
          places = places.subspan(static_cast<size_t>(taken));
        }
      };
      stage.tree.deal(static_cast<uint64_t>(draw), places_, visit);
      batch.finish();
    }

    const MixtureOrder& order_;
    uint64_t seed_;
    int64_t first_draw_;
    /// The position after the last read.
    int64_t next_ = 0;
    int64_t held_from_ = 0;
    std::vector<int64_t> held_;
    std::vector<uint32_t> places_;
  };

  /// Draws are numbered on from one epoch to the next, so that a source is used up before any of
  /// its samples repeats. The last draw's number must not overflow.
  int64_t draw_at(std::string_view who, int64_t epoch, int64_t position) const {
    return (in_range(who, "epoch", epoch, 0, (kMaxSize / info().size) - 1) * info().size) +
           position;
  }

  void add_stage(std::string_view who, Change change, uint64_t mark) {
    check_sources(who, change, sizes_);
    const int64_t first = draw_at(
        who, change.epoch, in_range(who, "a change's position", change.position, 0, info().size));
    const Stage* last = stages_.size() == 0 ? nullptr : &stages_[stages_.size() - 1];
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
        Generation next{.size = change.numbers[i], .before = source, .start = turn};
        next.number = source ? source->number + 1 : 0;
        next.unused = source ? source->our_epoch(turn) : 0;
        source = std::make_shared<Generation>(std::move(next));
      }
      stage.offsets[i] = turn - stage.offsets[i];
      stage.sources.push_back(std::move(source));
    }
    stage.change = std::move(change);
    stage.mark = mark;
    stages_.add(std::move(stage));
  }

  /// The present size of each source, and its first index in the dataset.
  std::vector<int64_t> sizes_;
  std::vector<int64_t> starts_;
  Stages stages_;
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

std::vector<std::pair<int64_t, int64_t>> first_sources(const Order& order) {
  const auto* mixture = dynamic_cast<const MixtureOrder*>(&order);
  return mixture != nullptr ? mixture->first_sources() : std::vector<std::pair<int64_t, int64_t>>();
}

std::optional<int64_t> draw_from_mixture(const Order& order, uint64_t key, int64_t epoch,
                                         int64_t position) {
  const auto* mixture = dynamic_cast<const MixtureOrder*>(&order);
  return mixture == nullptr ? std::nullopt
                            : std::optional(mixture->random_index(key, epoch, position));
}

}  // namespace samestep
