// Implements LoaderBase by passing each call on to the part of LoaderCore that does the work.
#include "data/loader/loader_agreement.h"
#include "data/loader/loader_core.h"

namespace samestep {

LoaderBase::LoaderBase(std::unique_ptr<detail::Source> source, std::optional<size_t> dataset_size,
                       const Group& group, const PrepareOptions& options)
    : core_(std::make_shared<LoaderCore>(std::move(source), dataset_size, group, options)) {}

int64_t LoaderBase::epoch() const {
  return core_->progress->shown().epoch;
}

int64_t LoaderBase::position() const {
  return core_->progress->shown().position;
}

const Group& LoaderBase::group() const {
  return core_->group;
}

int64_t LoaderBase::size() const {
  return Plan(core_->layout, core_->epoch_size(), 0).steps_of(core_->rules.rank);
}

void LoaderBase::set_epoch(int64_t epoch) {
  core_->progress->set_epoch(epoch);
  core_->set_dataset_epoch(core_->progress->next().epoch);
}

void LoaderBase::seek(int64_t epoch, int64_t position) {
  seek_together(*core_->progress, group(), epoch, position, core_->identity().size);
  core_->set_dataset_epoch(core_->progress->next().epoch);
}

void LoaderBase::set_weights(const std::vector<double>& weights) {
  set_weights_together(*core_->progress, group(), *core_->sampler.order(), weights);
}

void LoaderBase::set_global_batch(int64_t size) {
  set_global_batch_together(*core_->progress, group(), core_->rules, size);
}

std::vector<std::string> LoaderBase::changes() const {
  return core_->progress->with_history(&History::describe);
}

State LoaderBase::state_dict() const {
  warn_of(core_->progress->partial_step_warning());
  State state = core_->progress->state(core_->identity());
  if (core_->stream) {
    state.place = core_->stream->place(state.seed, core_->progress->cursor());
  }
  return state;
}

void LoaderBase::load_state_dict(const State& state) {
  const std::optional<std::string> warning = core_->check(state);
  core_->load(state, /*global_batch=*/0);
  warn_of(warning);
}

std::vector<int64_t> LoaderBase::indices_at(int64_t epoch, int64_t position,
                                            std::optional<int64_t> count) const {
  require(!core_->stream, "indices_at: a stream has no indices. Call batch_at().");
  return core_->replay("indices_at", epoch, position, count).indices;
}

detail::AnyBatch LoaderBase::fetch_at(int64_t epoch, int64_t position,
                                      std::optional<int64_t> count) const {
  require(!core_->info().batched || count.value_or(1) == 1,
          "batch_at: a position of this sampler is a whole batch; got count {}. Leave count out.",
          count.value_or(1));
  const Job job = core_->replay("batch_at", epoch, position, count);
  Remarks remarks;
  detail::AnyBatch batch = core_->workers.replay(job, &remarks);
  core_->note_skips(job, remarks, /*replay=*/true);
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

std::shared_ptr<detail::Pass> LoaderBase::begin_pass(std::optional<int64_t> micro_batches,
                                                     bool across_epochs) const {
  Layout layout = micro_batches ? step_layout(core_->rules, {}, micro_batches) : core_->layout;
  if (across_epochs) {
    require(!core_->stream,
            "steps: across_epochs needs to know where an epoch ends, which a stream does not tell. "
            "Leave it off, and make the stream endless.");
    require(!core_->workers.source().follows_epochs(), "{}", kAcrossWithSetEpoch);
    layout.tail = Tail::Across;
  }
  return make_pass(core_, layout, micro_batches.has_value());
}

int64_t LoaderBase::count_steps(int64_t micro_batches) const {
  const Layout layout = step_layout(core_->rules, {}, micro_batches);
  return Plan(resized(layout, core_->progress->steered_batch()), core_->epoch_size(), 0).steps();
}

int64_t LoaderBase::checked_micro_batches(int64_t micro_batches) const {
  resized(step_layout(core_->rules, {}, micro_batches), core_->progress->steered_batch());
  return micro_batches;
}

int64_t LoaderBase::micro_batches_of(int64_t global_batch_size) const {
  return step_layout(core_->rules, global_batch_size).slots;
}

}  // namespace samestep
