#include "order/plan.h"

#include <cmath>
#include <set>

#include "order/epoch_reader.h"
#include "support.h"
#include "train/reduce/tree.h"

namespace samestep {
namespace {

/// The rule in words: cut or extend what remains, then deal it out.
std::vector<Indices> slow_batches(int64_t size, int64_t start, const ShardRules& rules) {
  const int64_t each = rules.split_batches ? rules.batch_size / rules.ranks : rules.batch_size;
  Indices rest = range(size);
  rest.erase(rest.begin(), rest.begin() + start);
  for (int64_t next = 0; std::ssize(rest) % (each * rules.ranks) != 0; ++next) {
    if (rules.drop_last) {
      rest.pop_back();
    } else if (rules.even_batches) {
      rest.push_back(next % size);
    } else {
      break;
    }
  }
  std::vector<Indices> batches;
  for (int64_t i = 0; i < std::ssize(rest); ++i) {
    if ((i / each) % rules.ranks == rules.rank) {
      batches.resize(batches.size() + (i % each == 0 ? 1 : 0));
      batches.back().push_back(rest[i]);
    }
  }
  return batches;
}

void compare_with_slow(int64_t size, int64_t start, const ShardRules& rules) {
  EpochReader reader(sequential_order(size), 0, 0);
  const Plan plan(batch_layout("test", rules), size, start);
  std::vector<Indices> batches;
  for (int64_t step = 0; step < plan.steps(); ++step) {
    for (const Part& part : plan.parts(step)) {
      batches.push_back(reader.read(part.position, part.count));
      ASSERT_EQ(part.real, std::clamp<int64_t>(size - part.position, 0, part.count));
    }
  }
  ASSERT_EQ(batches, slow_batches(size, start, rules));
  ASSERT_EQ(plan.steps_of(rules.rank), std::ssize(batches));
}

TEST(Plan, EqualsASlowModel) {
  for (int64_t size = 1; size <= 26; ++size) {
    for (int64_t batch = 1; batch <= 6; ++batch) {
      for (int64_t ranks = 1; ranks <= 8; ++ranks) {
        for (int flags = 0; flags < (batch % ranks == 0 ? 8 : 4); ++flags) {
          for (int64_t case_number = 0; case_number < ranks * (size + 1); ++case_number) {
            ASSERT_NO_FATAL_FAILURE(compare_with_slow(size, case_number / ranks,
                                                      {.batch_size = batch,
                                                       .ranks = ranks,
                                                       .rank = case_number % ranks,
                                                       .drop_last = (flags & 1) != 0,
                                                       .even_batches = (flags & 2) != 0,
                                                       .split_batches = (flags & 4) != 0}))
                << size << ' ' << batch << ' ' << ranks << ' ' << flags << ' ' << case_number;
          }
        }
      }
    }
  }
}

TEST(Plan, MicroBatchesDoNotDependOnTheRanks) {
  for (int64_t slots = 1; slots <= 9; ++slots) {
    for (int64_t ranks = 1; ranks <= 11; ++ranks) {
      Indices positions;
      for (int64_t step = 0; step * slots * 3 < 50; ++step) {
        for (int64_t rank = 0; rank < ranks; ++rank) {
          const Plan plan(step_layout({.batch_size = 3, .ranks = ranks, .rank = rank}, 3 * slots),
                          50, 0);
          for (const Part& part : plan.parts(step)) {
            ASSERT_EQ(part.position, 3 * ((step * slots) + part.slot));
            positions =
                EpochReader(sequential_order(50), 0, 0).read(part.position, part.count, positions);
          }
        }
      }
      ASSERT_EQ(positions, range(50));
    }
  }
}

TEST(Tree, HoldsFewNodesAndEndsInOneShape) {
  const auto join = [](const std::string& a, const std::string& b) {
    return "(" + a + " " + b + ")";
  };
  for (int64_t slots = 1; slots <= 70; ++slots) {
    std::set<std::string> shapes;
    for (int64_t ranks = 1; ranks <= 9; ++ranks) {
      Tree<std::string> whole(slots);
      for (int64_t rank = 0; rank < ranks; ++rank) {
        Tree<std::string> own(slots);
        const auto [begin, end] = slots_of(slots, ranks, rank);
        for (int64_t slot = begin; slot < end; ++slot) {
          own.add({.begin = slot, .end = slot + 1}, std::to_string(slot), join);
          ASSERT_LE(own.nodes().size(), (2 * std::log2(end - begin)) + 1);
        }
        for (const auto& node : own.nodes()) {
          whole.add(node.range, node.value, join);
        }
      }
      ASSERT_EQ(whole.nodes().size(), 1);
      shapes.insert(whole.nodes()[0].value);
    }
    ASSERT_EQ(shapes.size(), 1);
    ASSERT_TRUE(slots != 7 || shapes.contains("(((0 1) (2 3)) ((4 5) 6))"));
  }
}

TEST(Plan, HoldsAtTheLimits) {
  const ShardRules rules{.batch_size = int64_t{1} << 40, .ranks = 1 << 20, .rank = (1 << 20) - 1};
  const Plan plan(batch_layout("test", rules), kMaxSize, 1);
  EXPECT_EQ(plan.steps(), 4);
  EXPECT_EQ(plan.parts(3).at(0).real, rules.batch_size - 1);
}

TEST(Plan, LanesCountBatchesButStepsAreSizedInSamples) {
  const Layout layout = step_layout({.batch_size = 3, .lanes = 2}, 12);
  EXPECT_EQ(std::pair(layout.batch_size, layout.slots), (std::pair<int64_t, int64_t>(1, 4)));
  EXPECT_EQ(lane_of(layout, 2, /*steps=*/true, 0, 1), 0);
  EXPECT_EQ(lane_of(layout, 2, /*steps=*/false, 3, 0), 1);
}

TEST(Plan, RefusesBadRules) {
  EXPECT_TRUE(throws(
      [] {
        batch_layout("BatchSamplerShard", {.batch_size = 10, .ranks = 4, .split_batches = true});
      },
      {"BatchSamplerShard: split_batches needs a batch_size that num_processes divides; got 10 and "
       "4. Use 8 or 12."}));
  EXPECT_TRUE(throws([] { batch_layout("f", {.batch_size = 0}); }, {"batch_size", "got 0"}));
  EXPECT_TRUE(throws([] { batch_layout("f", {.ranks = 0}); }, {"num_processes", "got 0"}));
  EXPECT_TRUE(
      throws([] { batch_layout("f", {.ranks = 2, .rank = 2}); }, {"process_index", "got 2"}));
  EXPECT_TRUE(throws([] { step_layout({.batch_size = 32}, 100); }, {"100 and 32", "96 or 128"}));
  EXPECT_TRUE(throws([] { step_layout({.split_batches = true}, 1); }, {"split_batches"}));
}

TEST(Plan, ReplayReachesThePaddingAndNoFurther) {
  const Layout padded{.batch_size = 2, .slots = 3, .ranks = 3, .tail = Tail::Pad};
  EXPECT_EQ(replay_count(padded, "batch_at", 7, 6, 2), 2);
  EXPECT_EQ(replay_count(padded, "batch_at", 7, 10, 2), 2);
  EXPECT_TRUE(throws<std::out_of_range>([&] { replay_count(padded, "batch_at", 7, 12, 2); },
                                        {"from 0 to 11; got 12"}));
}

}  // namespace
}  // namespace samestep
