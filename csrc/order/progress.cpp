#include "order/progress.h"

#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "order/samples.h"

namespace samestep {

Cursor Progress::cursor() const {
  const std::scoped_lock lock(mutex_);
  const Cursor own = trained_.value_or(unless_cut_off());
  return untrained_.value_or(taken_back_ ? succeeded_.value_or(own) : own);
}

Cursor Progress::unless_cut_off() const {
  const bool inside = cursor_.position > 0 && !cursor_.ended;
  return joined_.is_cut_off() && inside ? Cursor{.epoch = cursor_.epoch + 1} : cursor_;
}

Cursor Progress::next() const {
  const std::scoped_lock lock(mutex_);
  return cursor_.ended ? Cursor{.epoch = cursor_.epoch + 1} : cursor_;
}

Cursor Progress::shown() const {
  const std::scoped_lock lock(mutex_);
  return cursor_.ended && !(held_ && cursor_.open) ? next() : unless_cut_off();
}

State Progress::state(const Identity& identity) const {
  const std::scoped_lock lock(mutex_);
  const Cursor now = cursor();
  ++use_->states;
  return {.epoch = now.epoch,
          .position = now.position,
          .size = now.ended ? now.position : identity.size,
          .seed = seed_,
          .order = identity.order,
          .digest = identity.digest,
          .changes = history_.text(),
          .data = identity.data,
          .samples = samples_,
          .open = now.open,
          .shuffles = family_ && family_->count() > 1 ? family_->count() : 0,
          .portable = portable_};
}

int64_t Progress::open_pass() {
  const std::scoped_lock lock(mutex_);
  leave_joined();
  joined_ = JoinedPass::open();
  return ++passes_;
}

void Progress::leave_pass(int64_t pass, bool ended) {
  const std::scoped_lock lock(mutex_);
  if (pass == passes_ && ended) {
    joined_.end();
  } else if (pass == passes_) {
    leave_joined();
  }
}

void Progress::move_to(const Cursor& cursor) {
  cursor_ = cursor;
  untrained_ = succeeded_ = trained_ = unused_ = std::nullopt;
  joined_ = joined_.is_cut_off() ? JoinedPass() : joined_;
  last_move_ = ++owner_;
}

void Progress::leave_joined() {
  // A pass whose last batch was handed out, in the saved run or in this one, is over too.
  if (joined_.is_cut_off() && cursor_.ended) {
    close_pass();
  } else if (const Cursor now = unless_cut_off(); now != cursor_) {
    held_.reset();
    move_to(now);
  }
  joined_ = {};
}

std::optional<Leg> Progress::begin_pass(bool steps) {
  const std::scoped_lock lock(mutex_);
  if (next_pass_empty_) {
    close_pass();
    return std::nullopt;
  }
  if (sequential_ && !steps) {
    displaced_ = {use_->open_passes > 0 ? owner_ + 1 : 0, cursor_};
    cursor_.position = held_ || cursor_.ended ? cursor_.position : 0;
  }
  ++use_->open_passes;
  last_move_ = steps ? owner_ + 1 : last_move_;
  return new_leg(next().epoch, steps);
}

void Progress::end_pass(int64_t leg, bool peeked, bool interrupted) {
  const std::scoped_lock lock(mutex_);
  if (--use_->open_passes > 0 && peeked && leg == owner_ && leg == displaced_.first) {
    cursor_ = displaced_.second;
  } else if (!held_ && !interrupted && (leg == owner_ || use_->open_passes == 0)) {
    close_pass();
  }
}

void Progress::close_pass() {
  cursor_.open = next_pass_empty_ = false;
  if (held_) {
    held_->open = false;
  }
}

void Progress::advance(int64_t leg, int64_t position, bool ended) {
  const std::scoped_lock lock(mutex_);
  if (leg == owner_) {
    unused_ = hands_out_steps_ ? std::optional(next()) : std::nullopt;
    cursor_ = {.epoch = owners_epoch_, .position = position, .ended = ended, .open = ended};
    held_ = untrained_ = succeeded_ = std::nullopt;
    next_pass_empty_ = false;
    ++use_->moves;
    joined_.use();
    if (family_) {
      family_->use(seed_, owners_epoch_);
    }
  }
}

void Progress::advance_across(int64_t leg, int64_t position, int64_t size) {
  const std::scoped_lock lock(mutex_);
  // A step that ends exactly with an epoch leaves the cursor at that end, as any other pass does.
  const int64_t epochs = std::max<int64_t>(position - 1, 0) / size;
  advance(leg, position - (epochs * size), position == (epochs + 1) * size);
  if (leg == owner_) {
    cursor_.epoch += epochs;
    // Such steps never end, so the caller has no code that waits for the end of this pass.
    cursor_.open = false;
  }
}

std::optional<Leg> Progress::follow(const Leg& last, const Cursor& reached) {
  const std::scoped_lock lock(mutex_);
  untrained_ = unused_ = std::nullopt;
  // A state with an open pass was loaded under this one, whose end is what that state had left.
  if (held_ && cursor_.open) {
    close_pass();
    return std::nullopt;
  }
  if (sequential_ && last.id >= last_move_ && last.id != owner_) {
    cursor_ = reached;
    ++owner_;
  } else if (last.steps && next().epoch == last.epoch) {
    last_move_ = owner_ + 1;
  }
  return new_leg(last.epoch, last.steps);
}

std::optional<Leg> Progress::new_leg(int64_t epoch, bool steps) {
  cursor_.open = cursor_.open && next().epoch == epoch;
  if (next().epoch != epoch) {
    return std::nullopt;
  }
  owners_epoch_ = epoch;
  hands_out_steps_ = steps;
  return Leg{
      .id = ++owner_, .seed = seed_, .epoch = epoch, .start = next().position, .steps = steps};
}

void Progress::set_epoch(int64_t epoch) {
  in_range("set_epoch", "epoch", epoch, 0, kMaxSize);
  const std::scoped_lock lock(mutex_);
  if (held_ && held_by_load_ && epoch < held_->epoch) {
    fail(
        "set_epoch: epoch {} comes before the loaded state's epoch {}, so its samples would "
        "repeat. Start the epoch loop at loader.epoch.",
        epoch, held_->epoch);
  }
  // A loaded position is remembered even if a later epoch is set in between. One from seek() is
  // forgotten as soon as another epoch is set, as a sampler forgets it.
  if (held_ && !held_by_load_ && epoch != held_->epoch) {
    held_.reset();
  }
  move_to(held_ && epoch == held_->epoch ? *held_ : Cursor{.epoch = epoch});
  next_pass_empty_ = cursor_.ended;
  seed_ = family_ ? family_->set_epoch(seed_, epoch) : seed_;
}

int64_t Progress::seek(int64_t position, int64_t size, std::optional<int64_t> epoch,
                       std::optional<uint64_t> seed) {
  const std::scoped_lock lock(mutex_);
  move_to({.epoch = epoch.value_or(next().epoch), .position = position, .ended = position == size});
  held_ = cursor_;
  held_by_load_ = next_pass_empty_ = false;
  seed_ = seed.value_or(seed_);
  return cursor_.epoch;
}

void Progress::change(Change change) {
  const std::scoped_lock lock(mutex_);
  change.epoch = next().epoch;
  change.position = next().position;
  if (change.kind == Change::Kind::Batch) {
    global_batch_ = change.numbers.at(0);
    global_batch_loaded_ = false;
  }
  if (history_.add(std::move(change))) {
    last_move_ = ++owner_;
  }
}

void Progress::jump(int64_t epoch, int64_t position, int64_t size) {
  in_range("seek", "epoch", epoch, 0, kMaxSize);
  in_range("seek", "position", position, 0, size < 0 ? kMaxSize : size);
  const std::scoped_lock lock(mutex_);
  if (next() != Cursor{.epoch = epoch, .position = position}) {
    change({.kind = Change::Kind::Seek, .numbers = {epoch, position}});
  }
  seek(position, size, epoch);
}

void Progress::use_across(bool across) {
  const std::scoped_lock lock(mutex_);
  if (history_.across(next().epoch, next().position) != across) {
    history_.add({.kind = Change::Kind::Across,
                  .epoch = next().epoch,
                  .position = next().position,
                  .numbers = {across ? 1 : 0}});
  }
}

bool Progress::across(int64_t epoch, int64_t position) const {
  const std::scoped_lock lock(mutex_);
  return history_.across(epoch, position);
}

std::optional<std::string> Progress::check(const State& state, const Identity& identity,
                                           const std::optional<std::string>& samples) const {
  const std::scoped_lock lock(mutex_);
  check_state(state, identity, seed_after(state));
  return compare_samples(state.samples, samples.value_or(samples_));
}

void Progress::load(const State& state, int64_t global_batch) {
  const std::scoped_lock lock(mutex_);
  history_ = History::parse(state.changes);
  // The state's digests are of the same data, as check() has found, and of the new kernels.
  if (std::exchange(portable_, state.portable) != state.portable) {
    samples_ = state.samples;
  }
  seek(state.position, state.size, state.epoch, state.seed);
  cursor_.open = next_pass_empty_ = state.open && cursor_.ended;
  held_ = cursor_;
  held_by_load_ = true;
  if (family_) {
    family_->use(seed_, state.epoch);
    family_->set_count(state.shuffles > 0 ? state.shuffles : family_->count());
  }
  journal_ = Journal();
  if (global_batch > 0) {
    global_batch_ = global_batch;
    global_batch_loaded_ = true;
  }
}

void Progress::take_implicit_seed(ImplicitSeed family) {
  const std::scoped_lock lock(mutex_);
  seed_ = family.set_epoch(family.seed_of(family.count()), cursor_.epoch);
  family_ = std::move(family);
}

void Progress::release() {
  const std::scoped_lock lock(mutex_);
  close_pass();
  held_.reset();
}

std::optional<std::string> Progress::use_global_batch(int64_t size) {
  const std::scoped_lock lock(mutex_);
  const int64_t saved = std::exchange(global_batch_, size);
  if (std::exchange(global_batch_loaded_, false) && saved != size) {
    return changed_setting("global batch", std::to_string(saved), std::to_string(size));
  }
  return std::nullopt;
}

bool Progress::begin_step(const Cursor& start) {
  const std::scoped_lock lock(mutex_);
  untrained_ = start;
  joined_.use();
  return journal_.wants_gradients();
}

void Progress::end_step(const Cursor& start) {
  const std::scoped_lock lock(mutex_);
  untrained_ = unused_ = std::nullopt;
  succeeded_ = start;
  ++use_->trained;
}

void Progress::give_back_unused_step() {
  const std::scoped_lock lock(mutex_);
  if (use_->trained > 0 && !trained_ && !untrained_) {
    untrained_ = unused_;
  }
}

std::optional<std::string> Progress::partial_step_warning() const {
  const std::scoped_lock lock(mutex_);
  if (!untrained_ || untrained_ != succeeded_) {
    return std::nullopt;
  }
  return text(
      "samestep: the step at epoch {}, position {} failed, or is under way, after another backward "
      "of it had succeeded. A run that resumes from this state repeats the whole step, and so any "
      "update that was already made. Resume from a checkpoint that was saved between steps.",
      untrained_->epoch, untrained_->position);
}

void Progress::begin_journal(const JournalName& name, bool writes) {
  const std::scoped_lock lock(mutex_);
  journal_.begin(name, cursor().epoch, cursor().position, writes);
}

void Progress::name_journal(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  journal_.name(id);
}

void Progress::expect_steps(const std::filesystem::path& checkpoint,
                            const std::vector<TrainedStep>& steps) {
  const std::scoped_lock lock(mutex_);
  journal_.expect(checkpoint, steps);
}

void Progress::take_journal(Progress& other) {
  if (&other != this) {
    const std::scoped_lock lock(mutex_, other.mutex_);
    std::swap(journal_, other.journal_);
  }
}

JournalVerdict Progress::note_step(TrainedStep step, int64_t slots) {
  const std::scoped_lock lock(mutex_);
  step.choices = absorb(history_.hash(), static_cast<uint64_t>(slots));
  return journal_.note(step);
}

}  // namespace samestep
