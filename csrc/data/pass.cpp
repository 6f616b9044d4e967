#include "base/error.h"
#include "data/loader_core.h"
#include "order/key.h"
#include "runtime/tensor_digest.h"
#include "trace/recorder.h"

namespace samestep {
namespace {

class PrefetchingPass final : public detail::Pass {
 public:
  PrefetchingPass(std::shared_ptr<LoaderCore> core, const Layout& layout, bool steps)
      : core_(std::move(core)), steps_(steps), plan_(layout, 0, 0) {
    start(core_->progress->begin_pass(steps));
  }

  bool done() override {
    Progress& progress = *core_->progress;
    while (!over_ && (next_ == length_ || !progress.owns(leg_.id))) {
      // A rank that has no batch in a short last step still reaches the epoch's end with the
      // others. If the cursor was moved under this leg, advance() changes nothing.
      progress.advance(leg_.id, plan_.size(), /*ended=*/true);
      start(progress.follow(leg_.epoch));
    }
    return over_;
  }

  Step<detail::AnyBatch> take() override {
    require<std::out_of_range>(!done(), "samestep: the pass has ended. Call begin() for the next.");
    const Layout& layout = plan_.layout();
    Step<detail::AnyBatch> step{{.epoch = leg_.epoch,
                                 .position = plan_.position(next_),
                                 .slots = layout.slots,
                                 .ranks = layout.ranks,
                                 .rank = layout.rank},
                                {}};
    Handed handed{.epoch = leg_.epoch, .position = step.position, .even = steps_ || plan_.even()};
    try {
      for (const Part& part : plan_.parts(next_)) {
        submit_ahead();
        const auto ticket = std::move(tickets_.front());
        tickets_.pop_front();
        step.batches.push_back(core_->workers.wait(*ticket));
        const int64_t samples = std::ssize(ticket->job.indices);
        step.micro_batches.push_back(
            {.slot = part.slot,
             .position = part.position,
             .samples = samples,
             .key = make_key(Purpose::Step, leg_.seed, leg_.epoch, part.position)});
        handed.samples += samples;
        handed.real += part.real == part.count ? samples : part.real;
      }
      trace(step);
      for (const detail::AnyBatch& batch : step.batches) {
        core_->to_device(batch);
      }
    } catch (...) {
      start(core_->progress->follow(leg_.epoch));  // Another try gets the same step.
      throw;
    }
    const int64_t end = plan_.end(next_++);
    core_->progress->advance(leg_.id, end, end == plan_.size());
    core_->last = handed;
    submit_ahead();
    return step;
  }

 private:
  /// Drops what was fetched ahead, and plans the rest of the epoch. Without a leg the pass is over.
  void start(const std::optional<Leg>& leg) {
    tickets_.clear();
    over_ = !leg;
    if (leg) {
      leg_ = *leg;
      reader_ = core_->reader(leg_.seed, leg_.epoch);
      plan_ = Plan(plan_.layout(), core_->info().size, leg_.start);
      length_ = steps_ ? plan_.steps() : plan_.steps_of(plan_.layout().rank);
      next_ = submitted_ = 0;
    }
  }

  void submit_ahead() {
    const SlotRange own = slots_of(plan_.layout().slots, plan_.layout().ranks, plan_.layout().rank);
    // A whole step ahead at least, since the caller takes it at once.
    const int64_t wanted = std::max(2 * core_->workers.threads(), own.end - own.begin);
    while (own.end > own.begin && submitted_ < length_ && std::ssize(tickets_) < wanted) {
      for (const Part& part : plan_.parts(submitted_)) {
        tickets_.push_back(core_->workers.submit(core_->job(*reader_, part.position, part.count)));
      }
      ++submitted_;
    }
  }

  void trace(const Step<detail::AnyBatch>& step) const {
    if (!recorder::active()) {
      return;
    }
    uint64_t hash = 0;
    for (const detail::AnyBatch& batch : step.batches) {
      core_->workers.source().visit(
          batch, [&](const at::Tensor& tensor) { hash = absorb(hash, digest_any(tensor)); });
    }
    recorder::batch(hash, Cursor{.epoch = step.epoch, .position = step.position});
  }

  std::shared_ptr<LoaderCore> core_;
  bool steps_;
  Plan plan_;
  Leg leg_;
  std::shared_ptr<EpochReader> reader_;
  int64_t length_ = 0;
  int64_t next_ = 0;
  int64_t submitted_ = 0;
  bool over_ = true;
  std::deque<std::shared_ptr<Workers::Ticket>> tickets_;
};

}  // namespace

std::shared_ptr<detail::Pass> make_pass(std::shared_ptr<LoaderCore> core, const Layout& layout,
                                        bool steps) {
  return std::make_shared<PrefetchingPass>(std::move(core), layout, steps);
}

}  // namespace samestep
