// Implements a pass over a prepared C++ loader: it has batches fetched ahead, hands them out in
// sequence, and moves the cursor. order/progress.h describes the protocol that it follows.
#include "base/error.h"
#include "data/loader_core.h"
#include "order/key.h"
#include "runtime/tensor_digest.h"
#include "trace/recorder.h"

namespace samestep {
namespace {

/// A pass that keeps the workers ahead of the caller. It works in legs: when somebody else moves
/// the cursor, it drops what was fetched ahead and plans again from there.
class PrefetchingPass final : public detail::Pass {
 public:
  PrefetchingPass(std::shared_ptr<LoaderCore> core, const Layout& layout, bool steps)
      : core_(std::move(core)), steps_(steps), plan_(layout, 0, 0) {
    start(core_->progress->begin_pass(steps));
  }

  bool done() override {
    Progress& progress = *core_->progress;
    // Even a leg that has handed out its last step asks for another. The cursor may have been moved
    // back within the epoch during that step, and the pass must then follow it.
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
        // In an order of batches, `real` and `count` count batches and not samples. A batch there
        // is either all padding or has none.
        handed.real += part.real == part.count ? samples : part.real;
      }
      trace(step);
      for (const detail::AnyBatch& batch : step.batches) {
        core_->to_device(batch);
      }
    } catch (...) {
      // Some of this step's tickets are used up, but the cursor has not moved. Start a new leg at
      // the cursor, so that a caller who catches the error and tries again gets the same step.
      start(core_->progress->follow(leg_.epoch));
      throw;
    }
    const int64_t end = plan_.end(next_++);
    core_->progress->advance(leg_.id, end, end == plan_.size());
    core_->last = handed;
    submit_ahead();
    return step;
  }

 private:
  /// Drops what was fetched ahead, and plans the rest of the epoch for `leg`. If there is no leg,
  /// the pass is over.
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

  /// Submits this rank's batches of the coming steps, until enough are waiting or the leg ends.
  void submit_ahead() {
    const SlotRange own = slots_of(plan_.layout().slots, plan_.layout().ranks, plan_.layout().rank);
    // Keep two batches waiting for each worker, but at least this rank's share of a step, because
    // take() needs all of those at once.
    const int64_t wanted = std::max(2 * core_->workers.threads(), own.end - own.begin);
    while (own.end > own.begin && submitted_ < length_ && std::ssize(tickets_) < wanted) {
      for (const Part& part : plan_.parts(submitted_)) {
        tickets_.push_back(core_->workers.submit(core_->job(*reader_, part.position, part.count)));
      }
      ++submitted_;
    }
  }

  /// Adds a digest of the step's batches to any trace that is open.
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
  /// Whether this is a pass of steps() and not of plain iteration.
  bool steps_;
  Plan plan_;
  Leg leg_;
  std::shared_ptr<EpochReader> reader_;
  /// The number of steps that this rank gets in the leg.
  int64_t length_ = 0;
  /// How many of those steps have been handed out.
  int64_t next_ = 0;
  /// How many of those steps have been submitted to the workers.
  int64_t submitted_ = 0;
  bool over_ = true;
  /// The batches that were submitted and not yet handed out, in the sequence of their positions.
  std::deque<std::shared_ptr<Workers::Ticket>> tickets_;
};

}  // namespace

std::shared_ptr<detail::Pass> make_pass(std::shared_ptr<LoaderCore> core, const Layout& layout,
                                        bool steps) {
  return std::make_shared<PrefetchingPass>(std::move(core), layout, steps);
}

}  // namespace samestep
