// The orders that treat all samples alike: sequential, "torch", "stateless" and "block".

#include "base/error.h"
#include "base/memory.h"
#include "order/from_functions.h"
#include "order/key.h"
#include "order/permutation.h"
#include "order/torch_order.h"

namespace samestep {
namespace {

/// One epoch of the "block" order, which keeps reads local. It shuffles blocks of `block`
/// neighbours, and then the samples within each `window` of positions.
auto block_permutations(int64_t size, int64_t block, int64_t window, uint64_t seed, int64_t epoch) {
  return in_periods(size, [=](int64_t round, int64_t start, int64_t count, int64_t* all) {
    const auto key = [&](int64_t slot) {
      return make_key(Purpose::Shuffle, seed, epoch, round, slot);
    };
    // The blocks' edges move with the epoch. So neighbours do not always share a window, and the
    // samples that fill no whole block, which come last, are not always the same.
    const auto shift = static_cast<int64_t>(uniform_below(key(2), static_cast<uint64_t>(size)));
    const int64_t whole_blocks = size / block;
    const Permutation blocks(std::max<int64_t>(whole_blocks, 1), key(1));
    const auto fill_window = [&](int64_t number, int64_t first, int64_t taken, int64_t* out) {
      Permutation(std::min(window, size - (number * window)), key(3 + number))
          .fill(first, taken, out);
      for (int64_t i = 0; i < taken; ++i) {
        const int64_t place = (number * window) + out[i];
        const int64_t own = place / block;
        const int64_t moved = own < whole_blocks ? (blocks(own) - own) * block : 0;
        out[i] = (place + moved + shift) % size;
      }
    };
    for_each_period(window, start, count, all, fill_window);
  });
}

/// One epoch of random_order(). If it is longer than the dataset, one permutation follows another.
std::unique_ptr<EpochOrder> random_epoch(int64_t size, const RandomOrderOptions& options,
                                         uint64_t seed, int64_t epoch) {
  if (options.order == "block") {
    return block_permutations(size, options.block_size, options.block_size * options.window_blocks,
                              seed, epoch);
  }
  if (options.order == "torch") {
    const uint64_t sum = seed + static_cast<uint64_t>(epoch);
    return options.replacement ? torch_draws(size, sum) : torch_permutations(size, sum);
  }
  if (!options.replacement) {
    return in_periods(size, [=](int64_t round, int64_t first, int64_t count, int64_t* out) {
      Permutation(size, make_key(Purpose::Shuffle, seed, epoch, round)).fill(first, count, out);
    });
  }
  return pointwise([=](int64_t position) {
    return uniform_below(make_key(Purpose::Draw, seed, epoch, position),
                         static_cast<uint64_t>(size));
  });
}

/// Returns a dataset's size if it is in range. An empty dataset gets an error with its own remedy.
int64_t checked_size(std::string_view who, int64_t size) {
  require(size != 0, "{}: the dataset must hold a sample; got size 0. Check its path and filters.",
          who);
  return in_range(who, "size", size, 1, kMaxSize);
}

}  // namespace

std::shared_ptr<const Order> sequential_order(int64_t size) {
  return in_sequence(
      {.name = "sequential", .size = checked_size("prepare", size), .dataset_size = size});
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
  return make_order(std::move(info), std::bind_front(random_epoch, size, options));
}

}  // namespace samestep
