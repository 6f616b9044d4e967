#include "data/loader_core.h"
#include "determinism/digests.h"
#include "determinism/recorder.h"
#include "order/error.h"
#include "order/key.h"

namespace samestep {
namespace {

class PrefetchingPass final : public detail::Pass {
 public:
  PrefetchingPass(std::shared_ptr<LoaderCore> core, const Layout& layout, bool steps)
      : core_(std::move(core)), steps_(steps), plan_(layout, 0, 0) {
    const bool evaluation = !steps && core_->info().name == "sequential";
    if (const auto start = core_->cursor().begin_pass(/*rewind=*/evaluation)) {
      start_at(*start);
    }
  }

  bool done() override {
    if (over_) {
      return true;
    }
    Cursor& cursor = core_->cursor();
    if (cursor.place() != expected_ || core_->seed != seed_) {
      // Someone else moved the cursor. What was fetched ahead would repeat or skip samples.
      if (cursor.next().epoch != epoch_) {
        return over_ = true;
      }
      start_at(cursor.next());
    }
    if (next_ == length_) {
      cursor.advance({.epoch = epoch_, .position = plan_.size(), .ended = true});
      over_ = true;
    }
    return over_;
  }

  Step<detail::AnyBatch> take() override {
    require<std::out_of_range>(!done(), "samestep: the pass has ended. Call begin() for the next.");
    const Layout& layout = plan_.layout();
    Step<detail::AnyBatch> step{{.epoch = epoch_,
                                 .position = plan_.position(next_),
                                 .slots = layout.slots,
                                 .ranks = layout.ranks,
                                 .rank = layout.rank},
                                {}};
    Handed handed{.epoch = epoch_, .position = step.position, .even = steps_ || plan_.even()};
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
             .key = make_key(Purpose::Step, seed_, epoch_, part.position)});
        handed.samples += samples;
        handed.real += part.real == part.count ? samples : part.real;
      }
      trace(step);
      for (const detail::AnyBatch& batch : step.batches) {
        core_->to_device(batch);
      }
    } catch (...) {
      start_at(core_->cursor().next());  // Another try gets the same step.
      throw;
    }
    const int64_t end = plan_.end(next_++);
    expected_ = {.epoch = epoch_, .position = end, .ended = end == plan_.size()};
    core_->cursor().advance(expected_);
    core_->last = handed;
    submit_ahead();
    return step;
  }

 private:
  void start_at(const Place& place) {
    tickets_.clear();
    order_.reset();
    epoch_ = place.epoch;
    seed_ = core_->seed;
    expected_ = core_->cursor().place();
    order_ = core_->open(epoch_);
    plan_ = Plan(plan_.layout(), core_->info().size, place.position);
    length_ = steps_ ? plan_.steps() : plan_.steps_of(plan_.layout().rank);
    next_ = submitted_ = 0;
    over_ = false;
  }

  void submit_ahead() {
    const Run run = run_of(plan_.layout().slots, plan_.layout().ranks, plan_.layout().rank);
    // A whole step ahead at least, since the caller takes it at once.
    const int64_t wanted = std::max(2 * core_->workers.threads(), run.end - run.begin);
    while (run.end > run.begin && submitted_ < length_ && std::ssize(tickets_) < wanted) {
      for (const Part& part : plan_.parts(submitted_)) {
        tickets_.push_back(
            core_->workers.submit(core_->job(*order_, epoch_, part.position, part.count)));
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
    recorder::batch(hash, Place{.epoch = step.epoch, .position = step.position});
  }

  std::shared_ptr<LoaderCore> core_;
  bool steps_;
  Plan plan_;
  std::shared_ptr<EpochOrder> order_;
  int64_t epoch_ = 0;
  uint64_t seed_ = 0;
  /// Where this pass left the cursor.
  Place expected_;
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
