#include <samestep/data/text/packing.h>

#include <random>

#include "support.h"

namespace samestep {
namespace {

TEST(KnownAnswers, Packing) {
  for (const KnownAnswer& known : known_answers("packing")) {
    const PackingPlan plan(known.list<int64_t>(2), known.integer(1), known.words[0]);
    Indices found;
    for (int64_t row = 0; row < plan.rows(); ++row) {
      for (const Segment& segment : plan.row(row)) {
        found.insert(found.end(), {row, segment.document, segment.offset, segment.length});
      }
    }
    EXPECT_EQ(found, Indices(known.expected.begin(), known.expected.end())) << known.line;
  }
}

TEST(Packing, PlacesEveryTokenOnce) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the cases are fixed.
  for (int trial = 0; trial < 400; ++trial) {
    const bool concat = trial % 2 == 0;
    const int64_t length = 1 + (trial % 17);
    Indices lengths{1};
    std::generate_n(std::back_inserter(lengths), random() % 30, [&] { return random() % 25; });
    const PackingPlan plan(lengths, length, concat ? "concat" : "best_fit");
    std::vector<Indices> tokens(lengths.size());
    for (int64_t row = 0; row < plan.rows(); ++row) {
      int64_t used = 0;
      for (const auto& [document, offset, count] : plan.row(row)) {
        ASSERT_GT(count, 0);
        ASSERT_TRUE(concat || lengths[document] > length || count == lengths[document]);
        std::ranges::transform(range(count), std::back_inserter(tokens[document]),
                               [first = offset](int64_t i) { return first + i; });
        used += count;
      }
      ASSERT_TRUE(used > 0 && used <= length);
      ASSERT_TRUE(!concat || used == length || row == plan.rows() - 1);
    }
    for (size_t i = 0; i < lengths.size(); ++i) {
      ASSERT_EQ(sorted(tokens[i]), range(lengths[i]));
    }
  }
}

TEST(Packing, NeedsNoMemoryForTheRowsOfLongDocuments) {
  const PackingPlan plan(Indices{int64_t{1} << 50, 3}, 4);
  EXPECT_EQ(plan.rows(), (int64_t{1} << 48) + 1);
  EXPECT_EQ(plan.row(plan.rows() - 1).at(0), (Segment{1, 0, 3}));
}

TEST(Packing, RefusesBadArguments) {
  EXPECT_TRUE(throws([] { PackingPlan(Indices{1}, 0); }, {"length", "got 0"}));
  EXPECT_TRUE(throws([] { PackingPlan(Indices{1, -2}, 4); }, {"document 1", "-2"}));
  EXPECT_TRUE(throws([] { PackingPlan(Indices{0, 0}, 4); }, {"no token"}));
  EXPECT_TRUE(throws([] { PackingPlan(Indices{1}, 4, "worst"); }, {"\"worst\"", "best_fit"}));
  EXPECT_TRUE(throws<std::out_of_range>([] { PackingPlan(Indices{1}, 4).row(1); }, {"got 1"}));
}

}  // namespace
}  // namespace samestep
