// The guard, digests and traces.
#include <numbers>
#include <thread>

#include "fixtures.h"
#include "ranks.h"

namespace samestep {
namespace {

void put(at::Device device = torch::kCPU) {
  torch::zeros({4}, device).put_(torch::tensor({0, 0}).to(device), torch::ones({2}, device));
}

void unpool() {
  torch::max_unpool2d(torch::ones({1, 1, 1}), torch::zeros({1, 1, 1}, torch::kLong), {2, 2});
}

struct UnpoolsInBackward : torch::autograd::Function<UnpoolsInBackward> {
  static torch::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                               const torch::Tensor& x) {
    return x * 1;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    unpool();
    return gradients;
  }
};

TEST(Guard, ListsOrRefusesNativeOps) {
  const torch::Tensor x = torch::ones({3});
  const DeterministicGuard guard;
  EXPECT_EQ(x.exp().sum().item<float>(), 3 * std::numbers::e_v<float>);
  EXPECT_TRUE(guard.native_ops().empty());
  EXPECT_EQ(x.lgamma().sum().item<float>(), 0);
  EXPECT_EQ(guard.native_ops(), std::vector<std::string>{"aten::lgamma"});
  const DeterministicGuard strict({.portable = true});
  EXPECT_THROW(x.lgamma(), c10::Error);
}

void unpool_in_backward() {
  UnpoolsInBackward::apply(torch::ones({}, torch::requires_grad())).backward();
}

TEST(Guard, NestsAndRestoresTheSwitches) {
  at::Context& context = at::globalContext();
  context.setBenchmarkCuDNN(true);
  const int threads = at::get_num_threads();
  const auto guarded = [&] {
    const DeterministicGuard outer({.threads = 3});
    {
      const DeterministicGuard inner({.mode = GuardMode::Warn, .threads = 1});
      EXPECT_TRUE(context.deterministicAlgorithmsWarnOnly());
      EXPECT_EQ(at::get_num_threads(), 1);
    }
    EXPECT_TRUE(context.deterministicAlgorithms() && context.deterministicCuDNN() &&
                !context.benchmarkCuDNN());
    EXPECT_STREQ(std::getenv("CUBLAS_WORKSPACE_CONFIG"), ":4096:8");
    EXPECT_EQ(at::get_num_threads(), 3);
    put();
  };
  EXPECT_TRUE(throws<c10::Error>(guarded, {"put_", "deterministic"}));
  EXPECT_TRUE(!context.deterministicAlgorithms() && !context.deterministicCuDNN() &&
              context.benchmarkCuDNN());
  EXPECT_EQ(at::get_num_threads(), threads);
  context.setBenchmarkCuDNN(false);
  EXPECT_TRUE(throws([] { DeterministicGuard({.threads = 0}); }, {"threads", "got 0"}));
}

TEST(Guard, OverlapsAcrossThreads) {
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([] {
      for (int i = 0; i < 500; ++i) {
        const DeterministicGuard guard({.audit = i % 3 == 0});
        EXPECT_THROW(put(), c10::Error);
      }
    });
  }
  std::ranges::for_each(threads, &std::thread::join);
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
}

TEST(Guard, ListsEachOpOnceFromAnyThreadAndFromBackward) {
  const Warnings quiet;
  const DeterministicGuard guard({.mode = GuardMode::Warn});
  put();
  std::thread([] { put(); }).join();
  unpool_in_backward();
  const std::vector<Finding> findings = guard.findings();
  ASSERT_EQ(findings.size(), 2);
  EXPECT_EQ(findings[0].op, "aten::put_");
  EXPECT_EQ(findings[0].count, 2);
  EXPECT_EQ(findings[1].op, "aten::max_unpool2d");
  EXPECT_NE(c10::str(guard).find("index_put_"), std::string::npos);
}

TEST(Guard, AllowsOnlyTheNamedOps) {
  {
    const DeterministicGuard guard({.allow = {"put_"}});
    put();
    EXPECT_TRUE(throws<c10::Error>(unpool_in_backward, {"max_unpool"}));
  }
  const DeterministicGuard guard({.allow = {"aten::max_unpool2d"}});
  unpool_in_backward();
  EXPECT_TRUE(throws<c10::Error>([] { put(); }, {"put_"}));
}

TEST(Guard, AuditsForCuda) {
  const DeterministicGuard guard({.audit = true});
  torch::adaptive_avg_pool2d(torch::ones({1, 5, 5}, torch::requires_grad()), {2, 2})
      .sum()
      .backward();
  ASSERT_EQ(guard.findings().size(), 1);
  EXPECT_EQ(guard.findings()[0].op, "aten::_adaptive_avg_pool2d_backward");
}

TEST(Digest, IsExactOnBitsAndBlindToStrides) {
  for (const KnownAnswer& known : known_answers("digest")) {
    const auto dtype = known.words[0] == "float32" ? torch::kFloat : torch::kShort;
    const torch::Tensor values = torch::arange(known.integer(1) * known.integer(2))
                                     .to(dtype)
                                     .view({known.integer(1), known.integer(2)});
    EXPECT_EQ(digest(values), known.expected[0]) << known.line;
    EXPECT_EQ(digest(values.t().contiguous().t()), known.expected[0]);
  }
  EXPECT_NE(digest(torch::tensor(0.0)), digest(torch::tensor(-0.0)));
  EXPECT_TRUE(throws([] { digest(torch::eye(2).to_sparse()); }, {"dense"}));
}

/// Four steps, under a trace. `fault` sees each step's number.
void traced(const std::filesystem::path& folder, TraceLevel level,
            const std::function<void(int, Trainer&)>& fault) {
  const DeterministicGuard guard({.threads = 1});
  Trainer trainer(Group(), 1);
  Trace trace(folder, level);
  for (int step = 0; step < 4; ++step) {
    fault(step, trainer);
    trainer.train(1);
    trace.record("step", step);
  }
}

TEST(Trace, NamesTheCause) {
  const Folder folder;
  const auto verdict = [&](const std::string& name,
                           const std::function<void(int, Trainer&)>& fault) {
    traced(folder / name, TraceLevel::Op, fault);
    return compare_traces(folder / "clean", folder / name);
  };
  traced(folder / "clean", TraceLevel::Op, [](int, Trainer&) {});
  const Verdict same = verdict("again", [](int, Trainer&) {});
  EXPECT_EQ(same.outcome, Outcome::Equal) << same.summary;
  EXPECT_EQ(same.steps_compared, 4);

  const Verdict flipped = verdict("flipped", [](int step, Trainer& trainer) {
    // Behind torch's back, as failing memory would, and after the last step's weights were seen.
    trainer.model->parameters()[0].data_ptr<float>()[0] += step == 2 ? 1 : 0;
  });
  EXPECT_EQ(flipped.cause, "op_inputs") << flipped.summary;
  EXPECT_EQ(flipped.step, 2);
  EXPECT_EQ(flipped.op, "aten::addmm");

  const Verdict skipped = verdict("skipped", [](int step, Trainer& trainer) {
    if (step == 3) {
      trainer.loader.set_epoch(5);
    }
  });
  EXPECT_EQ(skipped.cause, "batch") << skipped.summary;
  EXPECT_EQ(compare_traces(folder / "clean", folder / "none").outcome, Outcome::NoVerdict);
}

TEST_F(Gpu, TheGuardMakesCudnnAndCublasRepeat) {
  on_ranks(1, [] {
    const DeterministicGuard guard({.stand_ins = StandIns::None});
    const auto work = [] {
      torch::manual_seed(0);
      const torch::Tensor images =
          torch::randn({32, 16, 64, 64}, torch::device(torch::kCUDA).requires_grad(true));
      const torch::Tensor kernel =
          torch::randn({32, 16, 3, 3}, torch::device(torch::kCUDA).requires_grad(true));
      const torch::Tensor flat = torch::conv2d(images, kernel).flatten(1);
      flat.mm(flat.t()).sum().backward();
      EXPECT_EQ(digest(kernel.grad()), digest(kernel.grad().cpu()));
      return std::pair(digest(images.grad()), digest(kernel.grad()));
    };
    EXPECT_EQ(work(), work());
    EXPECT_TRUE(guard.findings().empty());
    const torch::Tensor input =
        torch::ones({1, 5, 5}, torch::device(torch::kCUDA).requires_grad(true));
    EXPECT_TRUE(throws<c10::Error>(
        [&] { torch::adaptive_avg_pool2d(input, {2, 2}).sum().backward(); }, {"deterministic"}));
    EXPECT_EQ(guard.findings().size(), 1);
  });
}

}  // namespace
}  // namespace samestep
