#include "data/loader_core.h"
#include "data/state_check.h"
#include "order/error.h"

namespace samestep {

LoaderBase::LoaderBase(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
                       const Group& group, const PrepareOptions& options)
    : core_(std::make_shared<LoaderCore>(std::move(source), dataset_size, group, options)) {}

int64_t LoaderBase::epoch() const {
  return core_->cursor().next().epoch;
}

int64_t LoaderBase::position() const {
  return core_->cursor().next().position;
}

const Group& LoaderBase::group() const {
  return core_->group;
}

int64_t LoaderBase::size() const {
  return Plan(batch_layout("prepare", core_->rules), core_->info().size, 0)
      .steps_of(core_->rules.rank);
}

void LoaderBase::set_epoch(int64_t epoch) {
  core_->cursor().set_epoch(epoch);
}

State LoaderBase::state_dict() const {
  State state = identity_of(core_->info(), core_->seed);
  state.epoch = core_->cursor().place().epoch;
  state.position = core_->cursor().place().position;
  return state;
}

void LoaderBase::load_state_dict(const State& state) {
  core_->load(state);
}

std::vector<int64_t> LoaderBase::indices_at(int64_t epoch, int64_t position,
                                            std::optional<int64_t> count) const {
  return core_->replay("indices_at", epoch, position, count).indices;
}

detail::AnyBatch LoaderBase::fetch_at(int64_t epoch, int64_t position,
                                      std::optional<int64_t> count) const {
  require(!core_->info().batched || count.value_or(1) == 1,
          "batch_at: a position of this sampler is a whole batch; got count {}. Leave count out.",
          count.value_or(1));
  detail::AnyBatch batch = core_->workers.fetch(core_->replay("batch_at", epoch, position, count));
  core_->to_device(batch);
  return batch;
}

at::Tensor LoaderBase::gather_for_metrics(const at::Tensor& rows) const {
  const Peers& peers = group().peers();
  const bool scalar = rows.dim() == 0;
  const int64_t kept = rows_to_keep(peers, core_->last, {scalar ? -1 : rows.size(0)}, "tensor")[0];
  return peers.gather_rows("gather_for_metrics",
                           (scalar ? rows.unsqueeze(0) : rows).narrow(0, 0, kept));
}

std::shared_ptr<detail::Pass> LoaderBase::begin_pass(
    std::optional<int64_t> global_batch_size) const {
  const Layout layout = global_batch_size ? step_layout(core_->rules, *global_batch_size)
                                          : batch_layout("prepare", core_->rules);
  core_->use_global_batch(layout.step_size());
  return make_pass(core_, layout, global_batch_size.has_value());
}

int64_t LoaderBase::count_steps(int64_t global_batch_size) const {
  return Plan(step_layout(core_->rules, global_batch_size), core_->info().size, 0).steps();
}

int64_t LoaderBase::global_batch_of(int64_t micro_batches) const {
  return samestep::global_batch_of(core_->rules, micro_batches);
}

void LoaderBase::require_fixed_batches() const {
  require(!core_->info().batched,
          "steps: a sampler of whole batches has no global batch size. Call "
          "steps({{.micro_batches = S}}).");
}

}  // namespace samestep
