// A program written against release 0.1.0. It includes each header by its own path, and uses each
// public class, function, overload and field. If it stops compiling, users' programs do too: mend
// the library, and leave this file as it is.
#include <samestep/data/batch_sampler_shard.h>
#include <samestep/data/dataset_source.h>
#include <samestep/data/loader_base.h>
#include <samestep/data/packed.h>
#include <samestep/data/prepare.h>
#include <samestep/data/sample_generator.h>
#include <samestep/data/samplers.h>
#include <samestep/data/state.h>
#include <samestep/data/step.h>
#include <samestep/determinism/digest.h>
#include <samestep/determinism/guard.h>
#include <samestep/determinism/trace.h>
#include <samestep/determinism/trace_diff.h>
#include <samestep/distributed/group.h>
#include <samestep/export.h>
#include <samestep/order/order.h>
#include <samestep/order/packing.h>
#include <samestep/samestep.h>
#include <samestep/train/checkpoint.h>
#include <samestep/train/gradient_reducer.h>
#include <torch/torch.h>

#include "support.h"

#ifndef SAMESTEP_API
#error "samestep/export.h must define SAMESTEP_API"
#endif

namespace release_0_1_0 {
namespace {

using Batch = torch::data::Example<>;
using Picks = std::vector<size_t>;
using SharedOrder = std::shared_ptr<const samestep::Order>;

struct Numbers : torch::data::Dataset<Numbers> {
  Batch get(size_t index) override {
    const at::Generator generator = samestep::sample_generator();
    const uint64_t key = samestep::sample_seed();
    return {torch::rand({2}, generator) + static_cast<double>(key % 2),
            torch::tensor(static_cast<int64_t>(index))};
  }
  std::optional<size_t> size() const override { return 12; }
};

/// A user's own order, in which position p holds the batch {2p, 2p + 1}.
class Pairs : public samestep::Order {
 public:
  Pairs()
      : Order(samestep::OrderInfo{
            .name = "pairs", .size = 6, .dataset_size = 12, .digest = 1, .batched = true}) {}

  std::unique_ptr<samestep::EpochOrder> open(uint64_t /*seed*/, int64_t /*epoch*/) const override {
    return std::make_unique<Epoch>();
  }

 private:
  struct Epoch : samestep::EpochOrder {
    int64_t width(int64_t /*start*/, int64_t count) override { return 2 * count; }
    void fill(int64_t start, int64_t count, int64_t* out) override {
      std::iota(out, out + (2 * count), 2 * start);
    }
  };
};

/// A user's own sample type, which collates itself and shows its tensors.
struct Boxed {
  static Boxed collate(const std::vector<Boxed>& samples) { return samples.back(); }
  void for_each_tensor(const std::function<void(at::Tensor&)>& visitor) { visitor(value); }

  at::Tensor value;
};

struct Boxes : torch::data::Dataset<Boxes, Boxed> {
  Boxed get(size_t index) override { return {torch::tensor(static_cast<int64_t>(index))}; }
  std::optional<size_t> size() const override { return 4; }
};

TEST(Release, Orders) {
  static_assert(samestep::kMaxSize == int64_t{1} << 62);
  const Indices sizes{2, 2};
  const std::vector<double> doubles{1, 3};
  const std::vector<float> floats{1, 3};
  const samestep::RandomOrderOptions options{
      .replacement = true, .num_samples = 4, .order = "stateless"};
  for (const SharedOrder& order :
       {samestep::sequential_order(4), samestep::random_order(4),
        samestep::random_order(9, options), samestep::weighted_order(doubles, 4, true),
        samestep::weighted_order(floats, 4, true), samestep::mixture_order(sizes, doubles, 4),
        samestep::token_budget_order(Indices{2, 2, 2, 2}, 2)}) {
    const samestep::OrderInfo& info = order->info();
    const std::unique_ptr<samestep::EpochOrder> epoch = order->open(/*seed=*/1, /*epoch=*/0);
    Indices indices(epoch->width(0, info.size));
    epoch->fill(0, info.size, indices.data());
    EXPECT_EQ(indices.size(), 4U) << info.name;
  }
}

TEST(Release, Samplers) {
  const at::Tensor tensor = torch::ones({4});
  const std::vector<double> weights{1, 1, 1, 1};
  const std::vector<samestep::OrderSampler> samplers{
      samestep::OrderSampler(samestep::sequential_order(4)),
      samestep::SeedableRandomSampler(4),
      samestep::SeedableRandomSampler(4, 1),
      samestep::SeedableRandomSampler(4, std::nullopt, {.order = "stateless"}),
      samestep::WeightedSampler(tensor, 4),
      samestep::WeightedSampler(tensor, 4, false),
      samestep::WeightedSampler(tensor, 4, false, 1),
      samestep::WeightedSampler(weights, 4),
      samestep::WeightedSampler(weights, 4, false),
      samestep::WeightedSampler(weights, 4, false, 1),
      samestep::MixtureSampler({2, 2}, {1, 1}, 4),
      samestep::MixtureSampler({2, 2}, {1, 1}, 4, 1),
      samestep::TokenBudgetBatchSampler({2, 2, 2, 2}, 2),
      samestep::TokenBudgetBatchSampler({2, 2, 2, 2}, 2, 1)};
  for (const samestep::OrderSampler& sampler : samplers) {
    EXPECT_EQ(sampler.size(), 4);
  }

  static_assert(std::is_convertible_v<samestep::OrderSampler*, torch::data::samplers::Sampler<>*>);
  samestep::OrderSampler sampler(std::make_shared<Pairs>(), /*seed=*/5);
  sampler.set_epoch(2);
  sampler.seek(1);
  torch::serialize::OutputArchive out;
  sampler.save(out);
  std::stringstream stream;
  out.save_to(stream);
  torch::serialize::InputArchive in;
  in.load_from(stream);
  sampler.load(in);
  sampler.reset();
  sampler.reset(std::nullopt);
  EXPECT_EQ(sampler.next(1), Picks({2, 3}));
  const samestep::OrderSampler& view = sampler;
  EXPECT_EQ(view.seed(), 5U);
  EXPECT_EQ(view.epoch(), 2);
  EXPECT_EQ(view.position(), 1);
  EXPECT_EQ(view.order()->info().name, "pairs");
}

TEST(Release, Shards) {
  const samestep::ShardOptions options{.batch_size = 2,
                                       .num_processes = 2,
                                       .process_index = 1,
                                       .drop_last = false,
                                       .even_batches = true,
                                       .split_batches = false};
  samestep::BatchSamplerShard shard(samestep::OrderSampler(samestep::sequential_order(12)),
                                    options);
  shard.set_epoch(1);
  shard.seek(4);
  std::stringstream stream;
  torch::save(shard, stream);
  torch::load(shard, stream);
  shard.reset();
  shard.reset(std::nullopt);
  EXPECT_EQ(shard.next(2), Picks({6, 7}));
  const samestep::BatchSamplerShard& view = shard;
  EXPECT_EQ(view.epoch(), 1);
  EXPECT_EQ(view.position(), 4);
  EXPECT_EQ(view.size(), 3);
  const torch::data::datasets::TensorDataset rows(torch::arange(12));
  EXPECT_EQ(torch::data::make_data_loader(rows, shard, 2)->begin()->size(), 2U);
}

TEST(Release, Groups) {
  const samestep::GroupOptions options{.device = torch::kCPU, .timeout = std::chrono::seconds(60)};
  EXPECT_EQ(samestep::Group::from_env(options).size(), 1);
  // This call would start CUDA where there is a GPU, so it is only compiled.
  static_assert(std::is_same_v<decltype(samestep::Group::from_env()), samestep::Group>);
  EXPECT_EQ(samestep::Group().rank(), 0);
  const samestep::Group group(torch::kCPU);
  const at::Tensor tensor = torch::ones({2}, group.device());
  group.barrier();
  group.broadcast(tensor);
  group.broadcast(tensor, /*root=*/0);
  group.all_reduce(tensor);
  EXPECT_TRUE(group.all_gather(tensor).equal(tensor));
}

TEST(Release, Loaders) {
  const samestep::Group group;
  const samestep::PrepareOptions options{.batch_size = 2,
                                         .shuffle = false,
                                         .sampler = std::nullopt,
                                         .seed = 7,
                                         .workers = 0,
                                         .drop_last = false,
                                         .even_batches = true,
                                         .split_batches = false,
                                         .order = "torch"};
  samestep::Loader<Batch> loader = samestep::prepare(Numbers(), group, options);
  static_assert(std::ranges::input_range<samestep::Loader<Batch>>);
  samestep::LoaderBase& base = loader;
  const samestep::Loader<Batch>& view = loader;
  base.set_epoch(1);
  for (Batch& batch : view | std::views::take(1)) {
    EXPECT_TRUE(view.gather_for_metrics(batch.target).equal(batch.target));
    EXPECT_TRUE(view.batch_at(1, 0).data.equal(batch.data));
  }
  EXPECT_EQ(view.epoch(), 1);
  EXPECT_EQ(view.position(), 2);
  EXPECT_EQ(view.size(), 6);
  EXPECT_EQ(view.device(), view.group().device());
  EXPECT_EQ(view.indices_at(0, 2), Indices({2, 3}));
  EXPECT_EQ(view.indices_at(0, 2, 1), Indices({2}));
  EXPECT_EQ(view.batch_at(0, 2, 3).target.numel(), 3);

  const samestep::State state{
      .epoch = 3, .position = 4, .size = 12, .seed = 7, .order = "sequential", .digest = ""};
  const std::string json = state.to_json();
  base.load_state_dict(samestep::State::from_json(json));
  EXPECT_TRUE(view.state_dict() == state);

  const samestep::Loader<Batch> made(Numbers(), 12, group, options);
  auto next = made.begin();
  ++next;
  next++;
  EXPECT_TRUE(next != made.end());
  EXPECT_EQ(next->target[0].item<int64_t>(), 4);

  const auto stacked = samestep::prepare(Numbers().map(torch::data::transforms::Stack<>()), group);
  EXPECT_EQ((*stacked.begin()).data.size(0), 1);
  const auto rows =
      samestep::prepare(torch::data::datasets::TensorDataset(torch::arange(4)), group);
  EXPECT_EQ(rows.batch_at(0, 3).data.item<int64_t>(), 3);
  EXPECT_EQ(samestep::prepare(Boxes(), group, options).batch_at(0, 0).value.item<int64_t>(), 1);

  const samestep::DatasetError error("unreadable", 1, 2);
  static_assert(std::is_convertible_v<samestep::DatasetError*, std::runtime_error*>);
  EXPECT_EQ(Indices({error.epoch, error.position}), Indices({1, 2}));
}

TEST(Release, Steps) {
  const samestep::MicroBatch part{.slot = 0, .position = 4, .samples = 2, .key = 9};
  const samestep::StepInfo info{
      .epoch = 0, .position = 4, .slots = 1, .ranks = 1, .rank = 0, .micro_batches = {part}};
  const samestep::Step<int> own{info, {5}};
  EXPECT_EQ(own.batches.size(), own.micro_batches.size());

  const auto loader = samestep::prepare(Numbers(), samestep::Group(), {.batch_size = 2});
  const samestep::Steps<Batch> steps = loader.steps(/*global_batch_size=*/4);
  EXPECT_EQ(steps.size(), 3);
  EXPECT_TRUE(steps.begin() != steps.end());
  EXPECT_EQ(loader.steps(samestep::MicroBatches{.micro_batches = 3}).size(), 2);
  const auto pairs = samestep::prepare(
      Numbers(), samestep::Group(), {.sampler = samestep::OrderSampler(std::make_shared<Pairs>())});
  EXPECT_EQ(pairs.steps({.micro_batches = 2}).size(), 3);
}

TEST(Release, Training) {
  const samestep::Group group;
  auto loader = samestep::prepare(Numbers(), group, {.batch_size = 2, .shuffle = true});
  torch::nn::Linear model(2, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  samestep::GradientReducer reducer(*model, group);
  const auto loss = [&](const Batch& batch) { return model(batch.data).mean(); };
  for (samestep::Step<Batch>& step : loader.steps(4)) {
    const at::Tensor mean = reducer.backward(step, [&](Batch& batch) { return loss(batch); });
    EXPECT_TRUE(reducer.backward(std::as_const(step), loss).equal(mean));
    reducer.backward(step, [&](const Batch& batch) { return std::pair(loss(batch), 2); });
    reducer.backward(step, [&](const Batch& batch) { return std::pair(loss(batch), 0.5); });
    reducer.backward(
        step, [&](const Batch& batch) { return std::pair(loss(batch), batch.target.sum()); });
    optimizer.step();
  }
  EXPECT_EQ(std::as_const(reducer).bytes_sent(), 0);

  const Folder folder;
  const std::filesystem::path path = folder / "checkpoint";
  const samestep::Stateful stateful = &loader;
  const samestep::Objects objects{
      {"model", model.get()}, {"optimizer", &optimizer}, {"loader", stateful}};
  const samestep::Value tensor = torch::ones({1});
  const samestep::Values values{
      {"flag", true}, {"steps", 3}, {"best", 0.5}, {"note", "text"}, {"tensor", tensor}};
  samestep::save_checkpoint(path, group, objects);
  samestep::save_checkpoint(path, *model, optimizer, loader);
  samestep::save_checkpoint(path, group, objects, values);
  EXPECT_EQ(samestep::load_checkpoint(path, group, objects).size(), values.size());
  samestep::save_checkpoint(path, *model, optimizer, loader, values);
  const samestep::Values loaded = samestep::load_checkpoint(path, *model, optimizer, loader);
  EXPECT_TRUE(std::get<bool>(loaded.at("flag")));
  EXPECT_EQ(std::get<int64_t>(loaded.at("steps")), 3);
  EXPECT_EQ(std::get<double>(loaded.at("best")), 0.5);
  EXPECT_EQ(std::get<std::string>(loaded.at("note")), "text");
  EXPECT_EQ(std::get<at::Tensor>(loaded.at("tensor")).numel(), 1);
}

TEST(Release, Packing) {
  const Indices lengths{3, 1, 2};
  const samestep::PackingPlan plan(lengths, 4);
  EXPECT_EQ(Indices({plan.rows(), plan.length(), plan.tokens()}), Indices({2, 4, 6}));
  const std::vector<samestep::Segment> row = samestep::PackingPlan(lengths, 4, "concat").row(1);
  EXPECT_TRUE(row.at(0) == (samestep::Segment{.document = 2, .offset = 0, .length = 2}));

  const samestep::Packed::Read read = [&](int64_t document) {
    return torch::arange(lengths[document]);
  };
  samestep::Packed packed(lengths, read, 4);
  const samestep::Packed joined(lengths, read, 4, "concat");
  EXPECT_EQ(joined.size(), 2U);
  EXPECT_EQ(joined.plan().tokens(), 6);
  const samestep::PackedRows first = packed.get(0);
  const samestep::PackedRows copy{.input_ids = first.input_ids,
                                  .labels = first.labels,
                                  .position_ids = first.position_ids,
                                  .segment_ids = first.segment_ids};
  samestep::PackedRows batch = samestep::PackedRows::collate({first, copy});
  batch.for_each_tensor([](at::Tensor& column) { EXPECT_EQ(column.numel(), 8); });
  const samestep::Loader<samestep::PackedRows> loader =
      samestep::prepare(packed, samestep::Group());
  EXPECT_EQ(loader.size(), 2);
}

TEST(Release, Guards) {
  const samestep::GuardOptions options{
      .mode = samestep::GuardMode::Warn, .threads = 1, .allow = {"aten::put_"}, .audit = true};
  const samestep::DeterministicGuard plain;
  const samestep::DeterministicGuard strict({.mode = samestep::GuardMode::Error});
  const samestep::DeterministicGuard guard(options);
  std::vector<samestep::Finding> findings = guard.findings();
  findings.push_back({.op = "op", .reason = "reason", .count = 1, .advice = "advice"});
  std::ostringstream table;
  table << guard;
  EXPECT_FALSE(table.str().empty());
}

TEST(Release, Traces) {
  const at::Tensor tensor = torch::ones({2});
  const uint64_t digest = samestep::digest(tensor);
  EXPECT_EQ(digest, samestep::digest(static_cast<const at::TensorBase&>(tensor)));

  const Folder folder;
  {
    samestep::Trace trace(folder / "default");
    trace.record("tensor", tensor);
    trace.record("number", 0.5);
  }
  for (const samestep::TraceLevel level : {samestep::TraceLevel::Step, samestep::TraceLevel::Op}) {
    const samestep::Trace trace(folder / std::to_string(static_cast<int>(level)), level);
  }

  static_assert(static_cast<int>(samestep::Outcome::Equal) == 0);
  static_assert(static_cast<int>(samestep::Outcome::Different) == 1);
  static_assert(static_cast<int>(samestep::Outcome::NoVerdict) == 2);
  const samestep::Verdict none{.outcome = samestep::Outcome::NoVerdict,
                               .cause = "",
                               .summary = "",
                               .advice = {"advice"},
                               .step = -1,
                               .rank = -1,
                               .steps_compared = 0,
                               .op = "",
                               .shapes = "",
                               .phase = "",
                               .source = ""};
  const std::filesystem::path missing = folder / "missing";
  EXPECT_EQ(samestep::compare_traces(missing, missing).outcome, none.outcome);
  EXPECT_EQ(samestep::compare_traces(missing, missing, /*rerun=*/true).outcome, none.outcome);
}

}  // namespace
}  // namespace release_0_1_0
