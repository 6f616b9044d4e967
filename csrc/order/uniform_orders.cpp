// The orders that treat all samples alike: sequential, "torch", "stateless" and "block".
#include <samestep/order/order.h>

#include <algorithm>

#include "base/error.h"
#include "base/memory.h"
#include "order/block_order.h"
#include "order/key.h"
#include "order/permutation.h"
#include "order/pointwise.h"
#include "order/torch_order.h"

namespace samestep {
namespace {

class SequentialOrder final : public Order {
 public:
  using Order::Order;

  std::unique_ptr<EpochOrder> open(uint64_t /*seed*/, int64_t /*epoch*/) const override {
    return pointwise([](int64_t position) { return position; });
  }
};

/// One epoch of the "stateless" order. If the epoch is longer than the dataset, one permutation
/// follows another, each under its own key.
class StatelessPermutations final : public EpochOrder {
 public:
  StatelessPermutations(int64_t size, uint64_t seed, int64_t epoch)
      : size_(size), seed_(seed), epoch_(epoch) {}

  void fill(int64_t start, int64_t count, int64_t* out) override {
    while (count > 0) {
      const int64_t first = start % size_;
      const int64_t taken = std::min(count, size_ - first);
      Permutation(size_, make_key(Purpose::Shuffle, seed_, epoch_, start / size_))
          .fill(first, taken, out);
      start += taken;
      count -= taken;
      out += taken;
    }
  }

 private:
  int64_t size_;
  uint64_t seed_;
  int64_t epoch_;
};

/// The orders of random_order().
class RandomOrder final : public Order {
 public:
  RandomOrder(OrderInfo info, RandomOrderOptions options)
      : Order(std::move(info)), options_(std::move(options)) {}

  std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
    const int64_t size = info().dataset_size;
    if (options_.order == "block") {
      return block_permutations(size, options_.block_size, options_.window_blocks, seed, epoch);
    }
    if (options_.order == "torch") {
      const uint64_t sum = seed + static_cast<uint64_t>(epoch);
      return options_.replacement ? torch_draws(size, sum) : torch_permutations(size, sum);
    }
    if (!options_.replacement) {
      return std::make_unique<StatelessPermutations>(size, seed, epoch);
    }
    return pointwise([=](int64_t position) {
      return uniform_below(make_key(Purpose::Draw, seed, epoch, position),
                           static_cast<uint64_t>(size));
    });
  }

 private:
  RandomOrderOptions options_;
};

/// Returns a dataset's size if it is in range. An empty dataset gets an error with its own remedy.
int64_t checked_size(std::string_view who, int64_t size) {
  require(size != 0, "{}: the dataset must hold a sample; got size 0. Check its path and filters.",
          who);
  return in_range(who, "size", size, 1, kMaxSize);
}

}  // namespace

std::shared_ptr<const Order> sequential_order(int64_t size) {
  return std::make_shared<SequentialOrder>(
      OrderInfo{.name = "sequential", .size = checked_size("prepare", size), .dataset_size = size});
}

std::shared_ptr<const Order> random_order(int64_t size, const RandomOrderOptions& options) {
  constexpr std::string_view kWho = "SeedableRandomSampler";
  checked_size(kWho, size);
  const bool block = options.order == "block";
  require(!block || !options.replacement,
          R"({}: the order "block" is a shuffle, and has no replacement. Use "stateless".)", kWho);
  require(block || options.order == "stateless" || options.order == "torch",
          R"({}: there is no order "{}". Use "torch", "stateless" or "block".)", kWho,
          printable(options.order));
  if (options.order == "torch" && !options.replacement) {
    require_memory(kWho, size, torch_index_bytes(size),
                   R"(Use order="stateless", which needs no table.)");
  }
  OrderInfo info{
      .name = options.order + (options.replacement ? "-replacement" : ""),
      .size = in_range(kWho, "num_samples", options.num_samples.value_or(size), 1, kMaxSize),
      .dataset_size = size};
  // A state's size is that of the epoch. Where the dataset's size differs from it, the digest must
  // hold that, or a state could be loaded on a dataset of another size.
  if (info.size != size) {
    info.digest = absorb(0, static_cast<uint64_t>(size));
  }
  if (block) {
    for (const int64_t value :
         {in_range(kWho, "block_size", options.block_size, 1, 1 << 30),
          in_range(kWho, "window_blocks", options.window_blocks, 1, 1 << 30)}) {
      info.digest = absorb(info.digest.value_or(0), static_cast<uint64_t>(value));
    }
  }
  return std::make_shared<RandomOrder>(std::move(info), options);
}

}  // namespace samestep
