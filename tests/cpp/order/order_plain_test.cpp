#include <samestep/order/order.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <random>
#include <set>

#include "base/hash.h"
#include "order/key.h"
#include "order/permutation.h"
#include "support.h"

namespace samestep {
namespace {

using Reals = std::vector<double>;

Indices read(const Order& order, uint64_t seed, int64_t epoch, int64_t start, int64_t count) {
  const auto opened = order.open(seed, epoch);
  Indices out(static_cast<size_t>(opened->width(start, count)));
  opened->fill(start, count, out.data());
  return out;
}

Indices epoch_of(const Order& order, int64_t epoch = 0) {
  return read(order, 1, epoch, 0, order.info().size);
}

std::vector<Simd> simd_paths() {
  std::vector<Simd> paths{Simd::Portable, Simd::Avx2, Simd::Avx512};
  std::erase_if(paths, [](Simd path) { return path > best_simd(); });
  return paths;
}

std::shared_ptr<const Order> order_of(const KnownAnswer& known) {
  const std::string& name = known.words[0];
  const bool replacement = name.ends_with("-replacement");
  if (name.starts_with("weighted")) {
    return weighted_order(known.list<double>(5), known.integer(6), replacement);
  }
  if (name == "mixture") {
    return mixture_order(known.list<int64_t>(5), known.list<double>(6), known.integer(7));
  }
  if (name == "token-budget") {
    return token_budget_order(known.list<int64_t>(5), known.integer(6));
  }
  return random_order(known.integer(5), {.replacement = replacement,
                                         .num_samples = known.integer(6),
                                         .order = name.substr(0, name.find('-'))});
}

TEST(KnownAnswers, Orders) {
  for (const KnownAnswer& known : known_answers("order")) {
    const Indices found =
        read(*order_of(known), known.seed(1), known.integer(2), known.integer(3), known.integer(4));
    EXPECT_EQ(found, Indices(known.expected.begin(), known.expected.end())) << known.line;
  }
}

TEST(KnownAnswers, Keys) {
  for (const KnownAnswer& known : known_answers("key")) {
    EXPECT_EQ(make_key(static_cast<Purpose>(known.integer(0)), known.seed(1), known.integer(2),
                       known.integer(3), known.integer(4)),
              known.expected.at(0));
  }
}

TEST(Stateless, IsABijection) {
  std::set<int64_t> sizes;
  for (int64_t size = 1; size <= 3000; ++size) {
    sizes.insert(size);
  }
  for (const int64_t edge :
       {1 << 12, 1 << 13, 1 << 16, 1 << 17, 1 << 18, 1 << 20, 100 * 100, 257 * 257, 1000 * 1000}) {
    sizes.insert({edge - 1, edge, edge + 1});
  }
  for (const int64_t size : sizes) {
    ASSERT_EQ(sorted(epoch_of(*random_order(size, {.order = "stateless"}))), range(size)) << size;
  }
}

TEST(Stateless, AllInstructionSetsAgreeAtAnySize) {
  for (const int64_t size : {int64_t{9}, int64_t{1000}, int64_t{65'537}, (int64_t{1} << 40) + 1,
                             (int64_t{1} << 61) + 1, kMaxSize - 1, kMaxSize}) {
    const Permutation order(size, 5);
    const int64_t count = std::min<int64_t>(size, 715);
    for (const Simd path : simd_paths()) {
      Indices out(static_cast<size_t>(count));
      order.fill(size - count, count, out.data(), path);
      for (int64_t i = 0; i < count; ++i) {
        ASSERT_EQ(out[i], order(size - count + i)) << size;
        ASSERT_TRUE(out[i] >= 0 && out[i] < size);
      }
      EXPECT_EQ(std::set(out.begin(), out.end()).size(), out.size());
    }
  }
}

TEST(Stateless, ABatchOfQueriesAgreesWithSingleOnes) {
  const Indices sizes{1, 2, 9, 1000, 65'537, (int64_t{1} << 40) + 1, kMaxSize};
  for (const Simd path : simd_paths()) {
    std::vector<uint32_t> places(3000);
    std::iota(places.begin(), places.end(), 0U);
    Indices values(places.size());
    Indices expected;
    Permutation::Batch batch;
    for (uint64_t key = 0; key < 14; ++key) {
      const int64_t size = sizes[key % sizes.size()];
      const int64_t count = std::min<int64_t>(size, key % 2 == 0 ? 3 : 300);
      batch.add({.size = size, .key = key, .position = size - count}, -3,
                std::span(places).subspan(expected.size(), count), values.data());
      for (int64_t position = size - count; position < size; ++position) {
        expected.push_back(Permutation(size, key)(position) - 3);
      }
    }
    batch.finish(path);
    values.resize(expected.size());
    EXPECT_EQ(values, expected);
  }
}

TEST(Stateless, UsesAllSeedBitsAndKeepsSeedsAndEpochsApart) {
  const auto order = random_order(100, {.order = "stateless"});
  EXPECT_NE(read(*order, 1, 0, 0, 100), read(*order, 0, 1, 0, 100));
  EXPECT_NE(read(*order, 0, 0, 0, 100), read(*order, uint64_t{1} << 63, 0, 0, 100));
}

TEST(Hash, AllInstructionSetsAndAllCutsAgree) {
  const Indices words = range(1001);
  const auto* bytes = reinterpret_cast<const char*>(words.data());
  for (const Simd path : simd_paths()) {
    for (const size_t count : {0, 19, 20, 21, 999, 1000}) {
      EXPECT_EQ(sum_words(bytes + 3, count, 9, path),
                sum_words(bytes + 3, count, 9, Simd::Portable));
    }
  }
  for (size_t cut = 0; cut < 30; ++cut) {
    Hasher hasher;
    hasher.update(bytes, cut);
    hasher.update(bytes + cut, 101 - cut);
    EXPECT_EQ(hasher.value(), hash_bytes(bytes, 101));
  }
}

TEST(Orders, GiveAnyStretchInAnySequence) {
  const Reals weights{1, 0, 3, 2, 5, 1, 1};
  for (const auto& order : {random_order(2'000'000), random_order(7, {.num_samples = 40}),
                            random_order(7, {.replacement = true, .num_samples = 40}),
                            random_order(7, {.num_samples = 40, .order = "stateless"}),
                            weighted_order(weights, 40, true), weighted_order(weights, 6, false),
                            mixture_order(Indices{3, 4}, Reals{1, 2}, 40)}) {
    const Indices all = epoch_of(*order);
    const auto opened = order->open(1, 0);
    for (const int64_t start : {int64_t{1}, std::ssize(all) - 3, int64_t{0}, std::ssize(all) / 2}) {
      Indices three(3);
      opened->fill(start, 3, three.data());
      EXPECT_EQ(three, Indices(all.begin() + start, all.begin() + start + 3)) << order->info().name;
    }
  }
}

TEST(Orders, RefuseBadArguments) {
  EXPECT_TRUE(throws([] { random_order(0); }, {"SeedableRandomSampler", "size 0"}));
  EXPECT_TRUE(throws([] { random_order(-3); }, {"-3", "2^62"}));
  EXPECT_TRUE(throws([] { random_order(kMaxSize + 1, {.order = "stateless"}); }, {"2^62"}));
  EXPECT_TRUE(throws([] { random_order(5, {.num_samples = 0}); }, {"num_samples", "got 0"}));
  EXPECT_TRUE(throws([] { random_order(5, {.order = "fast"}); }, {"\"fast\"", "stateless"}));
  EXPECT_TRUE(throws([] { random_order(int64_t{1} << 44); }, {"GiB", "stateless"}));
  EXPECT_TRUE(throws([] { mixture_order(Indices{3, 0}, Reals{1, 1}, 5); }, {"source 1 is empty"}));
  EXPECT_TRUE(throws([] { mixture_order(Indices{3}, Reals{1, 1}, 5); }, {"1 sizes and 2 weights"}));
  EXPECT_TRUE(throws([] { mixture_order(Indices{kMaxSize, 1}, Reals{1, 1}, 5); }, {"sizes[1]"}));
  EXPECT_TRUE(throws([] { token_budget_order(Indices{3, 11}, 10); }, {"sample 1", "length 11"}));
  for (const double bad : {-1.0, std::nan(""), std::numeric_limits<double>::infinity()}) {
    EXPECT_TRUE(throws([&] { weighted_order(Reals{1, 2, bad, bad}, 1, true); }, {"index 2"}));
  }
  EXPECT_TRUE(throws([] { weighted_order(Reals{0, 0}, 1, true); }, {"positive", "index 0"}));
  EXPECT_TRUE(throws([] { weighted_order(Reals{1, 0, 1}, 3, false); }, {"3 and 2"}));
}

TEST(Weighted, DrawsInProportionAndNeverAZero) {
  for (const double scale : {1.0, 1e-310, 1e307}) {
    const Reals weights{0, scale, 7 * scale, 0, 2 * scale, 0.01 * scale, 0};
    const Indices draws = epoch_of(*weighted_order(weights, 400'000, true));
    for (size_t i = 0; i < weights.size(); ++i) {
      const double expected = weights[i] / scale / 10.01 * 400'000;
      EXPECT_NEAR(std::ranges::count(draws, i), expected, 5 * std::sqrt(expected)) << i;
    }
  }
}

TEST(Weighted, WithoutReplacementDrawsAsSuccessivePicksWould) {
  const Reals weights{1, 0, 2, 5};
  const auto order = weighted_order(weights, 2, false);
  std::vector<Reals> counts(4, Reals(4));
  for (int64_t epoch = 0; epoch < 100'000; ++epoch) {
    const Indices two = epoch_of(*order, epoch);
    ++counts[two[0]][two[1]];
  }
  for (size_t a = 0; a < 4; ++a) {
    for (size_t b = 0; b < 4; ++b) {
      const double expected = a == b ? 0 : 100'000 * weights[a] / 8 * weights[b] / (8 - weights[a]);
      EXPECT_NEAR(counts[a][b], expected, 5 * std::sqrt(expected));
    }
  }
}

TEST(Weighted, TakesMoreWeightsThanTorchDoes) {
  std::vector<float> weights((1 << 24) + 1, 1);
  weights.back() = 1 << 24;
  const Indices draws = epoch_of(*weighted_order(weights, 10'000, true));
  EXPECT_NEAR(std::ranges::count(draws, 1 << 24), 5000, 250);
}

TEST(Mixture, EveryPrefixIsInProportion) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the cases are fixed.
  for (int trial = 0; trial < 200; ++trial) {
    Reals weights(1 + (random() % 12));
    for (size_t i = 0; i < weights.size(); ++i) {
      // Fibonacci's ratio gives the deepest tree, and so the largest error.
      weights[i] = trial % 2 == 0 ? std::pow(std::numbers::phi, i) * (1 + (trial * 1e-3))
                                  : 1.0 + static_cast<double>(random() % 1000);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const auto order = mixture_order(Indices(weights.size(), 10), weights, 1000);
    Reals counts(weights.size());
    double drawn = 0;
    for (int64_t epoch = 0; epoch < 3; ++epoch) {
      for (const int64_t index : epoch_of(*order, epoch)) {
        ++counts.at(index / 10);
        ++drawn;
        for (size_t i = 0; i < weights.size(); ++i) {
          ASSERT_NEAR(counts[i], drawn * weights[i] / total, 1.7);
        }
      }
    }
  }
}

TEST(Mixture, UsesASourceUpAcrossEpochsBeforeRepeating) {
  const auto order = mixture_order(Indices{37, 0, 5}, Reals{3, 0, 1}, 10);
  Indices first;
  for (int64_t epoch = 0; epoch < 20; ++epoch) {
    std::ranges::copy_if(epoch_of(*order, epoch), std::back_inserter(first),
                         [](int64_t i) { return i < 37; });
  }
  const Indices once(first.begin(), first.begin() + 37);
  const Indices twice(first.begin() + 37, first.begin() + 74);
  EXPECT_EQ(sorted(once), range(37));
  EXPECT_EQ(sorted(twice), range(37));
  EXPECT_NE(once, twice);
}

TEST(Mixture, LongStretchesAgreeWithSingleDraws) {
  const auto order = mixture_order(Indices{1, 7, 300, 70'000, 5}, Reals{1, 0.3, 4, 9, 0}, 100'000);
  const auto ahead = order->open(1, 2);
  Indices all(100'000);
  for (int64_t start = 0; start < 100'000; start += 250) {
    ahead->fill(start, 250, &all[start]);
  }
  const auto back = order->open(1, 2);
  for (int64_t position = 99'999, one = 0; position >= 0; position -= 7) {
    back->fill(position, 1, &one);
    ASSERT_EQ(one, all[position]) << position;
  }
}

TEST(Mixture, ResumesAnywhereAmongThousandsOfSources) {
  Reals weights(5000, 0.999 / 4999);
  weights.back() = 0.001;
  const auto order = mixture_order(Indices(5000, 3), weights, 1'000'000'000);
  const Indices last = read(*order, 1, 2, 999'900'000, 100'000);
  EXPECT_LT(std::ranges::max(last), 15'000);
  EXPECT_NEAR(std::ranges::count_if(last, [](int64_t i) { return i >= 14'997; }), 100, 3.4);
}

TEST(TokenBudget, KeepsTheBudgetWithLittlePadding) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the cases are fixed.
  std::lognormal_distribution<double> log_normal(5, 1);
  Indices lengths(20'000);
  std::ranges::generate(lengths,
                        [&] { return std::min<int64_t>(4096, std::llround(log_normal(random))); });
  const auto order = token_budget_order(lengths, 4096);
  std::vector<std::set<Indices>> batches(2);
  for (int64_t epoch = 0; epoch < 2; ++epoch) {
    EXPECT_EQ(sorted(epoch_of(*order, epoch)), range(20'000));
    double slots = 0;
    for (int64_t position = 0; position < order->info().size; ++position) {
      const Indices batch = read(*order, 1, epoch, position, 1);
      const int64_t longest =
          lengths[std::ranges::max(batch, {}, [&](int64_t i) { return lengths[i]; })];
      ASSERT_LE(longest * std::ssize(batch), 4096);
      slots += static_cast<double>(longest * std::ssize(batch));
      batches[epoch].insert(sorted(batch));
    }
    EXPECT_GT(std::accumulate(lengths.begin(), lengths.end(), 0.0) / slots, 0.95);
  }
  const auto repeated = std::ranges::count_if(
      batches[0], [&](const Indices& batch) { return batches[1].contains(batch); });
  EXPECT_LT(repeated, order->info().size / 4);
}

}  // namespace
}  // namespace samestep
