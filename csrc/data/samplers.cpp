// Implements the torch::data samplers: OrderSampler, WeightedSampler and BatchSamplerShard.
#include <ATen/CPUGeneratorImpl.h>
#include <samestep/data/batch_sampler_shard.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include "data/steering.h"
#include "data/tensor_orders.h"
#include "order/epoch_reader.h"
#include "order/plan.h"

namespace samestep {
namespace {

constexpr const char* kArchiveKey = "samestep_state";

/// Returns a shard's layout. Throws std::invalid_argument if the options are invalid.
Layout layout_of(const ShardOptions& options, const OrderInfo& info) {
  return batch_layout("BatchSamplerShard", {.batch_size = options.batch_size,
                                            .ranks = options.num_processes,
                                            .rank = options.process_index,
                                            .drop_last = options.drop_last,
                                            .even_batches = options.even_batches,
                                            .split_batches = options.split_batches,
                                            .batched = info.batched});
}

}  // namespace

OrderSampler::OrderSampler(std::shared_ptr<const Order> order, std::optional<uint64_t> seed)
    : order_(std::move(order)), steering_(std::make_shared<Steering>()) {
  require(order_ != nullptr, "OrderSampler: the order must not be null. Pass one.");
  in_range("OrderSampler", "the order's size", size(), 1, kMaxSize);
  steering_->seed = seed.value_or(at::detail::getDefaultCPUGenerator().current_seed());
  steering_->explicit_seed = seed.has_value();
}

void OrderSampler::reset(std::optional<size_t> new_size) {
  const auto dataset_size = static_cast<size_t>(order_->info().dataset_size);
  require(new_size.value_or(dataset_size) == dataset_size,
          "reset: the size is part of the order; got {}, and the sampler's is {}. "
          "Make a new sampler.",
          new_size.value_or(0), dataset_size);
  const std::scoped_lock lock(steering_->mutex);
  EpochReader::reuse(reader_, order_, steering_->seed, steering_->epoch);
  reading_ = {.begun = true, .position = steering_->start};
}

OrderSampler::Reading& OrderSampler::reading() {
  if (!reading_.begun) {
    reset();
  }
  return reading_;
}

std::vector<size_t> OrderSampler::indices(int64_t position, int64_t count) {
  const std::vector<int64_t> found = reader_->read(position, count);
  return {found.begin(), found.end()};
}

std::optional<std::vector<size_t>> OrderSampler::next(size_t batch_size) {
  require(batch_size > 0, "next: batch_size must be at least 1; got 0. Ask for more.");
  const int64_t position = reading().position;
  const auto count = static_cast<int64_t>(
      std::min(order_->info().batched ? 1 : batch_size, static_cast<size_t>(size() - position)));
  if (count == 0) {
    return std::nullopt;
  }
  std::vector<size_t> batch = indices(position, count);
  reading_.position += count;
  return batch;
}

void OrderSampler::save(torch::serialize::OutputArchive& archive) const {
  const std::scoped_lock lock(steering_->mutex);
  // The archive holds the same JSON as a loader's state, so that load() can parse and check it with
  // the same code.
  Progress progress(order_->info().name, steering_->seed, steering_->explicit_seed);
  progress.seek(steering_->start, size(), steering_->epoch);
  archive.write(kArchiveKey, c10::IValue(progress.state(identity_of(order_->info())).to_json()));
}

void OrderSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue json;
  require(archive.try_read(kArchiveKey, json) && json.isString(),
          "load: the archive must hold {}, and does not. Load one that a samestep sampler saved.",
          kArchiveKey);
  const State state = State::from_json(json.toStringRef());
  // Passing the state's own seed accepts any seed: a sampler always takes the saved one.
  check_state(state, identity_of(order_->info()), state.seed);
  const std::scoped_lock lock(steering_->mutex);
  // Pass the seed on to a loader only if the load changes it. prepare() may have replaced this
  // rank's default seed with rank 0's. If each rank then loaded its own sampler's archive and
  // handed that seed to its loader, the ranks would follow different orders.
  steering_->for_followers([&](Progress& progress, bool takes_seed) {
    const bool reseeds = takes_seed && state.seed != steering_->seed;
    progress.seek(state.position, size(), state.epoch, reseeds ? state.seed : progress.seed());
  });
  steering_->seed = state.seed;
  steering_->explicit_seed = true;
  steering_->epoch = state.epoch;
  steering_->start = state.position;
  reading_.begun = false;
}

void OrderSampler::set_epoch(int64_t epoch) {
  in_range("set_epoch", "epoch", epoch, 0, kMaxSize);
  const std::scoped_lock lock(steering_->mutex);
  // The loaders go first, because one may refuse the epoch, and the sampler must then keep its own.
  steering_->for_followers([&](Progress& progress, bool) { progress.set_epoch(epoch); });
  if (std::exchange(steering_->epoch, epoch) != epoch) {
    steering_->start = 0;
  }
  reading_.begun = false;
}

void OrderSampler::seek(int64_t position) {
  in_range("seek", "position", position, 0, size());
  const std::scoped_lock lock(steering_->mutex);
  steering_->start = position;
  // A loader goes from epoch to epoch without telling its sampler, so the sampler's epoch may be
  // out of date. The position applies to the epoch of the loader's next batch, and the sampler
  // takes that epoch from the loader.
  steering_->for_followers(
      [&](Progress& progress, bool) { steering_->epoch = progress.seek(position, size()); });
  reading_.begun = false;
}

uint64_t OrderSampler::seed() const {
  const std::scoped_lock lock(steering_->mutex);
  return steering_->seed;
}

int64_t OrderSampler::epoch() const {
  const std::scoped_lock lock(steering_->mutex);
  return steering_->epoch;
}

int64_t OrderSampler::position() const {
  const std::scoped_lock lock(steering_->mutex);
  return steering_->start;
}

WeightedSampler::WeightedSampler(const at::Tensor& weights, int64_t num_samples, bool replacement,
                                 std::optional<uint64_t> seed)
    : OrderSampler(weighted_order_of(weights, num_samples, replacement), seed) {}

BatchSamplerShard::BatchSamplerShard(OrderSampler sampler, const ShardOptions& options)
    : sampler_(std::move(sampler)), options_(options) {
  // The layout is computed only to refuse bad options here and not at the first batch.
  layout_of(options_, sampler_.order()->info());
  sampler_.reading_.begun = false;
}

int64_t BatchSamplerShard::size() const {
  const Plan plan(layout_of(options_, sampler_.order()->info()), sampler_.size(), 0);
  return plan.steps_of(options_.process_index);
}

std::optional<std::vector<size_t>> BatchSamplerShard::next(size_t batch_size) {
  const OrderInfo& info = sampler_.order()->info();
  const Layout layout = layout_of(options_, info);
  require(info.batched || std::cmp_equal(batch_size, options_.batch_size) ||
              std::cmp_equal(batch_size, layout.batch_size),
          "BatchSamplerShard: the loader's batch_size must be the shard's; got {} and {}. "
          "Pass {} to make_data_loader.",
          batch_size, options_.batch_size, layout.batch_size);
  OrderSampler::Reading& reading = sampler_.reading();
  const Plan rest(layout, info.size, reading.position);
  if (rest.steps_of(layout.rank) == 0) {
    return std::nullopt;
  }
  const Part part = rest.parts(0).at(0);
  std::vector<size_t> batch = sampler_.indices(part.position, part.count);
  reading.position = rest.end(0);
  return batch;
}

}  // namespace samestep
