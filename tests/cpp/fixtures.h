// Datasets and a model for tests.
#pragma once

#include <samestep/samestep.h>
#include <torch/torch.h>

#include <atomic>

#include "strict/strict_nccl.h"
#include "support.h"

using Example = torch::data::Example<>;

inline Indices indices_of(const torch::Tensor& tensor) {
  const torch::Tensor flat = tensor.cpu().contiguous();
  return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
}

inline Indices randperm(int64_t size, uint64_t seed) {
  return indices_of(torch::randperm(size, at::detail::createCPUGenerator(seed)));
}

inline Indices part(const Indices& all, int64_t begin, int64_t end) {
  return {all.begin() + begin, all.begin() + end};
}

inline void append(Indices& all, const Indices& more) {
  all.insert(all.end(), more.begin(), more.end());
}

inline samestep::Group cpu_group(std::chrono::seconds timeout = std::chrono::seconds(120)) {
  const auto group = samestep::Group::from_env({.device = torch::kCPU, .timeout = timeout});
  return std::getenv("SAMESTEP_TEST_STRICT") == nullptr ? group : strict_twin(group);
}

/// The target is the index, and the data is noise from the sample's generator.
struct Noise : torch::data::Dataset<Noise> {
  explicit Noise(int64_t samples, int64_t throws_at = -1) : count(samples), bad(throws_at) {}

  Example get(size_t index) override {
    ++*reads;
    if (std::cmp_equal(index, bad)) {
      throw std::domain_error("unreadable");
    }
    return {torch::randn({6}, samestep::sample_generator()),
            torch::tensor(static_cast<int64_t>(index))};
  }
  std::optional<size_t> size() const override { return count; }

  int64_t count;
  int64_t bad;
  std::shared_ptr<std::atomic<int64_t>> reads = std::make_shared<std::atomic<int64_t>>(0);
};

/// The indices of one pass, or of its first batches.
template <typename Loader>
Indices take(Loader& loader, int64_t batches = -1) {
  Indices seen;
  for (auto& batch : loader) {
    append(seen, indices_of(batch.target));
    if (--batches == 0) {
      break;
    }
  }
  return seen;
}

inline torch::nn::Sequential make_model(uint64_t seed = 0) {
  namespace nn = torch::nn;
  torch::manual_seed(seed);
  return nn::Sequential(nn::Linear(6, 9), nn::Unflatten(nn::UnflattenOptions(1, {3, 3})),
                        nn::BatchNorm1d(3), nn::Flatten(), nn::Tanh(), nn::Dropout(0.5),
                        nn::Linear(9, 3));
}

inline torch::Tensor loss_of(torch::nn::Sequential& model, const Example& batch) {
  return torch::cross_entropy_loss(model->forward(batch.data), batch.target % 3);
}

inline std::string digest_of(const torch::nn::Module& model) {
  std::string all;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const torch::Tensor& tensor : tensors) {
      all += std::to_string(samestep::digest(tensor)) + " ";
    }
  }
  return all;
}

/// Everything that a small training run needs.
struct Trainer {
  explicit Trainer(const samestep::Group& group, int64_t workers = 0, int64_t size = 59)
      : model(make_model(group.rank())),
        loader(samestep::prepare(
            Noise(size), group, {.batch_size = 4, .shuffle = true, .seed = 3, .workers = workers})),
        optimizer((model->to(group.device()), model->parameters()), 0.01),
        reducer(*model, group) {}

  void train(int64_t steps, int64_t global_batch = 28) {
    while (steps > 0) {
      for (auto& step : loader.steps(global_batch)) {
        reducer.backward(step, [&](const Example& batch) { return loss_of(model, batch); });
        optimizer.step();
        if (--steps == 0) {
          break;
        }
      }
    }
  }

  torch::nn::Sequential model;
  samestep::Loader<Example> loader;
  torch::optim::Adam optimizer;
  samestep::GradientReducer reducer;
};

class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg() + "\n"; }
  std::string text;

 private:
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

/// Each of these tests runs in a process of its own, where CUDA has not started.
class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!torch::cuda::is_available()) {
      ASSERT_EQ(std::getenv("SAMESTEP_REQUIRE_GPU"), nullptr) << "there is no CUDA device";
      GTEST_SKIP() << "there is no CUDA device";
    }
  }
};
