// Implements a pass over a prepared C++ loader: it has batches fetched ahead, hands them out in
// sequence, and moves the cursor. order/progress.h describes the protocol that it follows.
#include "base/error.h"
#include "base/lifetime.h"
#include "data/loader_core.h"
#include "order/key.h"
#include "runtime/tensor_digest.h"
#include "trace/recorder.h"

namespace samestep {
namespace {

/// A pass that keeps the workers ahead of the caller. It works in legs: when somebody else moves
/// the cursor, it drops what was fetched ahead and plans again from there.
class PrefetchingPass final : public detail::Pass, NotCopyable {
 public:
  PrefetchingPass(std::shared_ptr<LoaderCore> core, const Layout& layout, bool steps)
      : core_(std::move(core)), steps_(steps), asked_(layout), plan_(layout, 0, 0) {
    warn_of(core_->progress->use_global_batch(steered().step_size()));
    number_ = core_->progress->open_pass();
    begin();
    ++core_->open_passes;
  }

  ~PrefetchingPass() override {
    if (!over_) {
      core_->progress->end_pass(leg_.id, /*peeked=*/handed_ == 1);
    }
    leave(/*ended=*/false);
  }

  bool done() override {
    Progress& progress = *core_->progress;
    look_ahead(next_);
    // Even a leg that has handed out its last step asks for another. The cursor may have been moved
    // back within the epoch during that step, and the pass must then follow it.
    while (!over_ && (next_ == length_ || !progress.owns(leg_.id))) {
      // A rank that has no batch in a short last step still reaches the epoch's end with the
      // others.
      if (progress.owns(leg_.id) && !across()) {
        if (leg_.start == 0 && plan_.steps() == 0 && plan_.size() > 0 && core_->checks) {
          throw std::invalid_argument(empty_epoch(plan_.layout(), plan_.size()));
        }
        note_rows(reached_.position, plan_.size());
        advance(plan_.size());
      }
      start(progress.follow(leg_, reached_));
      if (over_) {
        progress.end_pass(leg_.id, /*peeked=*/false);
        if (across()) {
          begin();
        }
      }
      look_ahead(next_);
    }
    if (over_) {
      leave(/*ended=*/true);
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
                                 .rank = layout.rank,
                                 .seed = leg_.seed,
                                 .loader = core_},
                                {}};
    Handed handed{.epoch = leg_.epoch, .position = step.position, .even = steps_ || plan_.even()};
    try {
      for (const Part& part : plan_.parts(next_)) {
        submit_ahead();
        const auto ticket = std::move(tickets_.front());
        tickets_.pop_front();
        step.batches.push_back(core_->workers.wait(*ticket));
        core_->note_skips(ticket->job, ticket->remarks, /*replay=*/false);
        const int64_t samples = std::ssize(ticket->job.indices);
        step.micro_batches.push_back(
            {.slot = part.slot,
             .position = part.position,
             .samples = samples,
             .key = make_key(Purpose::Step, leg_.seed, leg_.epoch, part.position),
             .has_gaps = ticket->remarks.has_gaps});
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
      // Some of this step's tickets are used up, but the cursor has not moved. Submit the step
      // anew, so that a caller who catches the error and tries again gets the same step.
      tickets_.clear();
      submitted_ = next_;
      throw;
    }
    note_rows(step.position, plan_.end(next_));
    advance(plan_.end(next_++));
    ++handed_;
    core_->last = handed;
    // Reading a stream may throw, which must not cost the caller this step.
    if (!core_->stream) {
      submit_ahead();
    }
    return step;
  }

 private:
  bool across() const { return asked_.tail == Tail::Across; }

  /// The layout that was asked for, under any global batch that has been set since.
  Layout steered() const {
    return steps_ ? resized(asked_, core_->progress->steered_batch()) : asked_;
  }

  /// Begins what Progress knows as a pass. Across epochs, one of those follows another for ever.
  void begin() {
    do {
      start(core_->progress->begin_pass(steps_));
    } while (over_ && across());
  }

  /// Tells, once, that the caller has seen the end of the pass or has dropped it.
  void leave(bool ended) {
    if (const int64_t number = std::exchange(number_, 0); number > 0) {
      core_->progress->leave_pass(number, ended);
      if (--core_->open_passes == 0) {
        core_->during_passes.reset();
      }
    }
  }

  /// Moves the cursor to `position`. At the epoch's end the dataset learns of the next epoch at
  /// once, so that a caller who sets another before the next pass has the last word.
  void advance(int64_t position) {
    reached_ = {.epoch = leg_.epoch, .position = position, .ended = position == plan_.size()};
    if (across()) {
      core_->progress->advance_across(leg_.id, position, plan_.size());
    } else {
      core_->progress->advance(leg_.id, position, reached_.ended);
    }
    if (reached_.ended) {
      core_->workers.set_epoch(core_->progress->next().epoch);
    }
  }

  /// Drops what was fetched ahead, and plans the rest of the epoch for `leg`. If there is no leg,
  /// the pass is over.
  void start(const std::optional<Leg>& leg) {
    tickets_.clear();
    over_ = !leg;
    if (leg) {
      leg_ = *leg;
      reached_ = {.epoch = leg_.epoch, .position = leg_.start};
      // This does something only if the sampler, or a nested pass, has changed the epoch.
      core_->workers.set_epoch(leg_.epoch);
      core_->follow_changes();
      core_->progress->use_across(across());
      plan(steered(), core_->info().size);
      next_ = submitted_ = 0;
    }
  }

  void plan(const Layout& layout, int64_t size) {
    plan_ = Plan(layout, size, leg_.start);
    length_ = steps_ ? plan_.steps() : plan_.steps_of(plan_.layout().rank);
  }

  /// Reads a stream to the end of the step after `step`, which tells whether `step` is the last.
  /// Its plan is endless until the end has been seen.
  void look_ahead(int64_t step) {
    if (!core_->stream || over_ || reached_.ended || !core_->progress->owns(leg_.id)) {
      return;
    }
    const auto size =
        core_->stream->reach({leg_.seed, leg_.epoch}, reached_.position, plan_.position(step + 2));
    if (size) {
      require(leg_.start <= *size,
              "samestep: the cursor is at row {} of epoch {}, and the stream has only {}. Restore "
              "its data, or seek to a row that it has.",
              leg_.start, leg_.epoch, *size);
      plan(plan_.layout(), *size);
    }
  }

  /// Tells a stream's reader of the rows that are handed out, and compares them with other ranks'.
  void note_rows(int64_t first, int64_t end) {
    if (!core_->stream || reached_.ended) {
      return;
    }
    const uint64_t digest = core_->stream->handed(first, end);
    const bool ended = end == plan_.size();
    if (Witness::is_due(end / plan_.layout().step_size(), ended) &&
        core_->witness.differs(text("{}/{}/{}", leg_.seed, leg_.epoch, ended ? -1 : end),
                               text("{} {}", end, digest))) {
      fail(
          "samestep: the ranks have read different rows by row {} of epoch {}, so rows are "
          "repeated "
          "and lost. Give every rank the whole stream, or accept this with .check = false.",
          end, leg_.epoch);
    }
  }

  /// Submits this rank's batches of the coming steps, until enough are waiting or the leg ends.
  void submit_ahead() {
    const SlotRange own = slots_of(plan_.layout().slots, plan_.layout().ranks, plan_.layout().rank);
    // Keep two batches waiting for each worker, but at least this rank's share of a step, because
    // take() needs all of those at once.
    const int64_t wanted = std::max(2 * core_->workers.threads(), own.end - own.begin);
    while (own.end > own.begin && submitted_ < length_ && std::ssize(tickets_) < wanted) {
      look_ahead(submitted_);
      for (const Part& part : plan_.parts(submitted_)) {
        tickets_.push_back(core_->workers.submit(
            core_->job(leg_.seed, leg_.epoch, part.position, part.count, across())));
      }
      ++submitted_;
    }
  }

  /// Adds a digest of the step's batches to any trace that is open.
  void trace(const Step<detail::AnyBatch>& step) const {
    if (!recorder::active()) {
      return;
    }
    std::vector<at::Tensor> tensors;
    for (const detail::AnyBatch& batch : step.batches) {
      core_->workers.source().visit(batch, [&](const at::Tensor& one) { tensors.push_back(one); });
    }
    uint64_t hash = 0;
    for (const uint64_t one : digest_each(tensors)) {
      hash = absorb(hash, one);
    }
    recorder::batch(hash, Cursor{.epoch = step.epoch, .position = step.position});
  }

  std::shared_ptr<LoaderCore> core_;
  /// Whether this is a pass of steps() and not of plain iteration.
  bool steps_;
  Layout asked_;
  Plan plan_;
  /// What Progress::open_pass() has returned, or 0 once the pass has been left.
  int64_t number_ = 0;
  Leg leg_;
  /// How far the leg has come, and the steps that the whole pass has handed out.
  Cursor reached_;
  int64_t handed_ = 0;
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
