// Groups that come from the caller's c10d objects, go back to them, and are split.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

Indices ranks_in(const Group& part, const Group& world) {
  return indices_of(part.all_gather(torch::tensor({world.rank()})));
}

std::string weights_after_training(const Group& group) {
  Trainer trainer(group);
  trainer.train(3);
  return digest_of(*trainer.model);
}

TEST(Groups, GoToC10dAndComeBack) {
  const auto check = [](const Group& world) {
    const c10::intrusive_ptr<c10d::ProcessGroup> theirs = world.to_c10d();
    EXPECT_EQ(std::pair(theirs->getRank(), theirs->getSize()),
              std::pair(static_cast<int>(world.rank()), static_cast<int>(world.size())));
    std::vector<torch::Tensor> largest{torch::tensor({world.rank() + 5})};
    theirs->allreduce(largest, {.reduceOp = c10d::ReduceOp::MAX})->wait();
    EXPECT_EQ(largest[0].item<int64_t>(), world.size() + 4);
    const Group back = Group::from_c10d(theirs);
    EXPECT_EQ(ranks_in(back, world), range(world.size()));
    EXPECT_EQ(ranks_in(back.split(world.rank()), world), Indices{world.rank()});
    EXPECT_EQ(weights_after_training(back), weights_after_training(Group()));
  };
  on_ranks(2, [&] { check(cpu_group()); });
  if (in_parent()) {
    check(Group());
    EXPECT_TRUE(throws([] { Group::from_c10d(c10::intrusive_ptr<c10d::ProcessGroup>()); },
                       {"from_c10d", "null"}));
  }
}

TEST(Groups, SplitByColorAndKey) {
  on_ranks(4, [] {
    const Group world = cpu_group();
    const Group part = world.split(world.rank() == 1 ? -7 : 3, /*key=*/-(world.rank() / 2));
    EXPECT_EQ(ranks_in(part, world), (world.rank() == 1 ? Indices{1} : Indices{2, 3, 0}));
    // The same color again, while the first group lives, must not meet that one's addresses.
    const Group again = world.split(3);
    EXPECT_EQ(ranks_in(again, world), range(4));
    const Group half = again.split(world.rank() % 2);
    EXPECT_EQ(ranks_in(half, world), (Indices{world.rank() % 2, 2 + (world.rank() % 2)}));
    EXPECT_EQ(weights_after_training(part), weights_after_training(half));
  });
}

TEST(Groups, ABackendSplitsOnlyWithItsStore) {
  on_ranks(2, [] {
    const Group world = cpu_group();
    const auto theirs = world.to_c10d();
    const auto backend = theirs->getBackend(at::kCPU);
    EXPECT_TRUE(throws([&] { Group::from_c10d(backend).split(0); }, {"split", "store"}));
    const Group own = Group::from_c10d(backend, at::kCPU, theirs->getStore());
    EXPECT_EQ(ranks_in(own.split(0, -world.rank()), world), (Indices{1, 0}));
  });
}

}  // namespace
}  // namespace samestep
