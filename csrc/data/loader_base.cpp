// Implements LoaderBase by passing each call on to the part of LoaderCore that does the work.
#include "base/error.h"
#include "data/loader_core.h"
#include "distributed/agreement.h"

namespace samestep {

LoaderBase::LoaderBase(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
                       const Group& group, const PrepareOptions& options)
    : core_(std::make_shared<LoaderCore>(std::move(source), dataset_size, group, options)) {}

int64_t LoaderBase::epoch() const {
  return core_->progress->next().epoch;
}

int64_t LoaderBase::position() const {
  return core_->progress->next().position;
}

const Group& LoaderBase::group() const {
  return core_->group;
}

int64_t LoaderBase::size() const {
  return Plan(core_->layout, core_->info().size, 0).steps_of(core_->rules.rank);
}

void LoaderBase::set_epoch(int64_t epoch) {
  core_->progress->set_epoch(epoch);
  core_->workers.set_epoch(this->epoch());
}

State LoaderBase::state_dict() const {
  warn_of(core_->progress->half_step());
  return core_->progress->state(identity_of(core_->info()));
}

void LoaderBase::load_state_dict(const State& state) {
  core_->progress->check(state, identity_of(core_->info()));
  core_->progress->load(state, /*global_batch=*/0);
  core_->workers.set_epoch(epoch());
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
  detail::AnyBatch batch = core_->workers.replay(core_->replay("batch_at", epoch, position, count));
  core_->to_device(batch);
  return batch;
}

at::Tensor LoaderBase::gather_for_metrics(const at::Tensor& rows) const {
  const bool scalar = rows.dim() == 0;
  const int64_t kept =
      rows_to_keep(core_->last, group(), {scalar ? -1 : rows.size(0)}, "tensor")[0];
  return gather_rows(group(), "gather_for_metrics",
                     (scalar ? rows.unsqueeze(0) : rows).narrow(0, 0, kept));
}

std::shared_ptr<detail::Pass> LoaderBase::begin_pass(std::optional<int64_t> micro_batches) const {
  const Layout layout =
      micro_batches ? step_layout(core_->rules, {}, micro_batches) : core_->layout;
  warn_of(core_->progress->use_global_batch(layout.step_size()));
  return make_pass(core_, layout, micro_batches.has_value());
}

int64_t LoaderBase::count_steps(int64_t micro_batches) const {
  return Plan(step_layout(core_->rules, {}, micro_batches), core_->info().size, 0).steps();
}

int64_t LoaderBase::micro_batches_of(int64_t global_batch_size) const {
  return step_layout(core_->rules, global_batch_size).slots;
}

}  // namespace samestep
