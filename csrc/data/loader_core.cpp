#include "data/loader_core.h"

#include "data/state_check.h"
#include "data/steering.h"
#include "distributed/agreement.h"
#include "order/error.h"
#include "order/hash.h"

namespace samestep {
namespace {

OrderSampler sampler_of(std::optional<size_t> dataset_size, const PrepareOptions& options) {
  require(dataset_size || options.sampler,
          "prepare: the dataset must know its size, and does not. Implement size(), or pass a "
          ".sampler.");
  const auto size =
      static_cast<int64_t>(std::min<size_t>(dataset_size.value_or(kMaxSize), kMaxSize + 1));
  require(
      options.order == "torch" || options.shuffle,
      R"(prepare: .order belongs to .shuffle; got "{}" without it. Pass .shuffle = true, or give )"
      "the order to the sampler.",
      printable(options.order));
  if (!options.sampler) {
    return OrderSampler(options.shuffle ? random_order(size, {.order = options.order})
                                        : sequential_order(size));
  }
  require(!options.shuffle,
          "prepare: .shuffle and .sampler exclude each other; got both. Drop one.");
  const int64_t needed = options.sampler->order()->info().dataset_size;
  require(needed <= size,
          "prepare: the sampler's indices must lie in the dataset; it draws from {} samples, and "
          "the dataset has {}. Make the sampler with the dataset's size.",
          needed, size);
  return *options.sampler;
}

}  // namespace

LoaderCore::LoaderCore(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
                       Group ranks, const PrepareOptions& options)
    : group(std::move(ranks)),
      sampler(sampler_of(dataset_size, options)),
      rules(rules_for("prepare", info().batched,
                      {.batch_size = options.batch_size,
                       .ranks = group.size(),
                       .rank = group.rank(),
                       .drop_last = options.drop_last,
                       .even_batches = options.even_batches && group.size() > 1,
                       .split_batches = options.split_batches})),
      seed(options.seed.value_or(sampler.seed())),
      explicit_seed(options.seed || sampler.steering_->explicit_seed),
      workers(std::move(source), in_range("prepare", "workers", options.workers, 0, 1024),
              group.device()) {
  agree_with_peers();
  batch_layout("prepare", rules);
}

void LoaderCore::agree_with_peers() {
  if (group.size() == 1) {
    return;
  }
  const State own = identity_of(info(), seed);
  Record fields;
  fields.add("seed", explicit_seed ? std::to_string(seed) : "").add("_seed", std::to_string(seed));
  fields.add("size", own.size).add("order", own.order).add("the sampler's settings", own.digest);
  fields.add("batch_size", rules.batch_size).add("drop_last", rules.drop_last ? 1 : 0);
  fields.add("even_batches", rules.even_batches ? 1 : 0);
  fields.add("split_batches", rules.split_batches ? 1 : 0);
  fields.add("epoch", cursor().next().epoch).add("position", cursor().next().position);
  constexpr std::string_view kRemedy = "Pass the same data and options on every rank.";
  seed = std::stoull(agree(group.peers(), "prepare", fields, kRemedy)[0].get("_seed"));
  // An Order of the caller's own may depend on more than it admits.
  const int64_t epoch = cursor().next().epoch;
  const std::vector<int64_t> first =
      job(*open(epoch), epoch, 0, std::min<int64_t>(own.size, 64)).indices;
  agree(group.peers(), "prepare",
        Record().add("the first indices", hex(hash_bytes(first.data(), first.size() * 8))),
        kRemedy);
}

Cursor& LoaderCore::cursor() {
  Steering& steering = *sampler.steering_;
  const std::scoped_lock lock(steering.mutex);
  const bool sought = std::exchange(seeks_followed_, steering.seeks) != steering.seeks;
  const bool epoch_set =
      std::exchange(epochs_followed_, steering.epochs_set) != steering.epochs_set;
  if (sought) {
    cursor_.advance({.epoch = steering.epoch,
                     .position = steering.start,
                     .ended = steering.start == info().size});
  } else if (epoch_set) {
    cursor_.set_epoch(steering.epoch);
  }
  return cursor_;
}

std::shared_ptr<EpochOrder> LoaderCore::open(int64_t epoch) {
  if (!opened_ || opened_for_ != std::pair(seed, epoch)) {
    opened_.reset();
    opened_ = sampler.order()->open(seed, epoch);
    opened_for_ = {seed, epoch};
  }
  return opened_;
}

Job LoaderCore::job(EpochOrder& order, int64_t epoch, int64_t position, int64_t count) const {
  Job job{
      .seed = seed, .epoch = epoch, .position = position, .batched = info().batched, .indices = {}};
  append_indices(order, info().size, position, count, job.indices);
  return job;
}

Job LoaderCore::replay(std::string_view who, int64_t epoch, int64_t position,
                       std::optional<int64_t> count) {
  in_range(who, "epoch", epoch, 0, kMaxSize);
  const Layout layout = batch_layout(who, rules);
  const int64_t found =
      replay_count(who, layout, info().size, position, count.value_or(layout.batch_size));
  return job(*open(epoch), epoch, position, found);
}

void LoaderCore::to_device(const detail::AnyBatch& batch) const {
  const at::Device device = group.device();
  workers.source().visit(batch, [&](at::Tensor& tensor) {
    if (tensor.defined() && tensor.device() != device) {
      tensor = tensor.to(device, /*non_blocking=*/device.is_cuda());
    }
  });
}

void LoaderCore::check(const State& state) const {
  check_state(state, identity_of(info(), seed), explicit_seed);
}

void LoaderCore::load(const State& state) {
  check(state);
  seed = state.seed;
  const std::scoped_lock lock(sampler.steering_->mutex);
  seeks_followed_ = sampler.steering_->seeks;
  epochs_followed_ = sampler.steering_->epochs_set;
  cursor_.load(
      {.epoch = state.epoch, .position = state.position, .ended = state.position == state.size});
}

void LoaderCore::use_global_batch(int64_t size) {
  if (std::exchange(global_batch_loaded, false) && global_batch != size) {
    TORCH_WARN(changed_setting("global batch", std::to_string(global_batch), std::to_string(size)));
  }
  global_batch = size;
}

}  // namespace samestep
