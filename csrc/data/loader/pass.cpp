// Implements a pass over a prepared C++ loader: it has batches fetched ahead, hands them out in
// sequence, and moves the cursor. order/pass.h has the rules for the cursor.
#include "order/pass.h"
#include "base/lifetime.h"
#include "base/tensor_digest.h"
#include "data/loader/loader_core.h"
#include "determinism/trace/recorder.h"
#include "order/key.h"

namespace samestep {
namespace {

/// A pass that keeps the workers ahead of the caller. It works in legs: when somebody else moves
/// the cursor, it drops what was fetched ahead and plans again from there.
class PrefetchingPass final : public detail::Pass, NotCopyable {
 public:
  PrefetchingPass(std::shared_ptr<LoaderCore> core, const Layout& layout, bool steps)
      : core_(std::move(core)),
        steps_(steps),
        pass_(*core_->progress, layout, steps, core_->checks),
        plan_(layout, 0, 0) {
    warn_of(pass_.note_global_batch());
    begin_leg();
    ++core_->open_passes;
  }

  ~PrefetchingPass() override { close(); }

  bool done() override {
    look_ahead(next_);
    while (!over_ && (next_ == length_ || !pass_.owns_cursor())) {
      // A rank that has no batch in a short last step still reaches the epoch's end with the
      // others.
      if (pass_.owns_cursor() && !ended_) {
        advance(plan_.size());
      }
      begin_leg();
      look_ahead(next_);
    }
    if (over_) {
      close();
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
        const uint64_t key = make_key(key_use("micro-batch"), leg_.seed, leg_.epoch, part.position);
        step.micro_batches.push_back({.slot = part.slot,
                                      .position = part.position,
                                      .samples = samples,
                                      .key = key,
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
  /// The loop may end long before this object does, and a reducer's guard must end with the loop.
  void close() {
    pass_.close(handed_, /*interrupted=*/false);
    if (!std::exchange(closed_, true) && --core_->open_passes == 0) {
      core_->during_passes.reset();
    }
  }

  /// Moves the cursor to `position`. At the epoch's end the dataset learns of the next epoch at
  /// once, so that a caller who sets another before the next pass has the last word.
  void advance(int64_t position) {
    const bool ended = position >= plan_.size();
    note_rows(position, ended);
    pass_.advance(position, ended, plan_.size());
    reached_ = position;
    ended_ = ended;
    if (ended) {
      core_->set_dataset_epoch(core_->progress->next().epoch);
    }
  }

  /// Drops what was fetched ahead, and plans the next leg. If there is none, the pass is over.
  void begin_leg() {
    const std::optional<Leg> leg = pass_.next_leg();
    tickets_.clear();
    over_ = !leg;
    if (leg) {
      leg_ = *leg;
      reached_ = leg_.start;
      ended_ = false;
      // This does something only if the sampler, or a nested pass, has changed the epoch.
      core_->set_dataset_epoch(leg_.epoch);
      core_->follow_changes();
      plan(pass_.layout(), core_->info().size);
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
    if (!core_->stream || over_ || ended_ || !pass_.owns_cursor()) {
      return;
    }
    const auto size =
        core_->stream->reach({leg_.seed, leg_.epoch}, reached_, plan_.position(step + 2));
    if (size) {
      require(leg_.start <= *size,
              "samestep: the cursor is at row {} of epoch {}, and the stream has only {}. Restore "
              "its data, or seek to a row that it has.",
              leg_.start, leg_.epoch, *size);
      plan(plan_.layout(), *size);
    }
  }

  /// Tells a stream's reader of the rows that are handed out, and compares them with other ranks'.
  void note_rows(int64_t end, bool ended) {
    if (!core_->stream) {
      return;
    }
    const uint64_t digest = core_->stream->handed(reached_, end);
    if (DigestComparison::is_due(end / plan_.layout().step_size(), ended) &&
        core_->comparison.differs(text("{}/{}/{}", leg_.seed, leg_.epoch, ended ? -1 : end),
                                  text("{} {}", end, digest))) {
      fail(
          "samestep: the ranks have read different rows by row {} of epoch {}, so rows are "
          "repeated and lost. Give every rank the whole stream, or accept this with .check = "
          "false.",
          end, leg_.epoch);
    }
  }

  /// Submits this rank's batches of the coming steps, until enough are waiting or the leg ends.
  void submit_ahead() {
    const SlotRange own = slots_of(plan_.layout().slots, plan_.layout().ranks, plan_.layout().rank);
    const bool across = plan_.layout().tail == Tail::Across;
    // Keep two batches waiting for each worker, but at least this rank's share of a step, because
    // take() needs all of those at once.
    const int64_t wanted = std::max(2 * core_->workers.threads(), own.end - own.begin);
    while (own.end > own.begin && submitted_ < length_ && std::ssize(tickets_) < wanted) {
      look_ahead(submitted_);
      for (const Part& part : plan_.parts(submitted_)) {
        tickets_.push_back(core_->workers.submit(
            core_->job(leg_.seed, leg_.epoch, part.position, part.count, across)));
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
    recorder::batch(digest_all(0, tensors), Cursor{.epoch = step.epoch, .position = step.position});
  }

  std::shared_ptr<LoaderCore> core_;
  /// Whether this is a pass of steps() and not of plain iteration.
  bool steps_;
  samestep::Pass pass_;
  Plan plan_;
  Leg leg_;
  /// How far the leg has come, and whether that is the epoch's end.
  int64_t reached_ = 0;
  bool ended_ = false;
  /// The steps that the whole pass has handed out.
  int64_t handed_ = 0;
  /// The number of steps that this rank gets in the leg.
  int64_t length_ = 0;
  /// How many of those steps have been handed out.
  int64_t next_ = 0;
  /// How many of those steps have been submitted to the workers.
  int64_t submitted_ = 0;
  bool over_ = true;
  bool closed_ = false;
  /// The batches that were submitted and not yet handed out, in the sequence of their positions.
  std::deque<std::shared_ptr<Workers::Ticket>> tickets_;
};

}  // namespace

std::shared_ptr<detail::Pass> make_pass(std::shared_ptr<LoaderCore> core, const Layout& layout,
                                        bool steps) {
  return std::make_shared<PrefetchingPass>(std::move(core), layout, steps);
}

}  // namespace samestep
