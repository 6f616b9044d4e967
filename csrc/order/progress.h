// How far a prepared loader has come. The C++ and the Python loader both drive this one state
// machine, so they obey the same rules. docs/reference/concepts.md tells those rules to users.
#pragma once

#include <mutex>

#include "order/history.h"
#include "order/identity.h"
#include "order/implicit_seed.h"
#include "order/joined_pass.h"
#include "order/journal.h"
#include "order/loader_use.h"

namespace samestep {

/// Everything before `position` of `epoch` has been handed to the caller.
struct Cursor {
  int64_t epoch = 0;
  int64_t position = 0;
  /// Whether `position` is the end of the epoch.
  bool ended = false;
  /// Whether the epoch's last batch has been handed out, but the caller's loop has not ended yet.
  bool open = false;

  bool operator==(const Cursor&) const = default;
};

/// A stretch of a pass that nobody else interrupts. A pass is one leg, unless the cursor is moved
/// under it, by a rollback for example. What it has fetched ahead is then useless, and it goes on
/// with a new leg.
struct Leg {
  int64_t id = 0;
  uint64_t seed = 0;
  int64_t epoch = 0;
  int64_t start = 0;
  /// Whether the pass is one of steps(), and not plain iteration.
  bool steps = false;
};

/// The seed and the cursor, which are equal on all ranks. It is thread-safe. Loaders call the
/// methods from open_pass() to end_pass() only through a Pass; see pass.h.
class Progress {
 public:
  /// `order` is the order's name. An explicit seed is one that the caller chose: a state with
  /// another seed is refused. Any other seed gives way to that of a state.
  Progress(std::string_view order, uint64_t seed, bool explicit_seed)
      : sequential_(order == "sequential"), explicit_seed_(explicit_seed), seed_(seed) {}

  uint64_t seed() const { return get(seed_); }
  /// The cursor as a state holds it: after an epoch's last batch, it is at the end of that epoch.
  /// After a step that has failed, it is at the start of that step.
  Cursor cursor() const;
  /// Where the next batch comes from: after an epoch's last batch, the start of the next epoch.
  Cursor next() const;
  /// What a loader tells as its epoch and position. That is next(), except after loading a state
  /// whose pass was open: the run is then still in that epoch, which has an empty pass left.
  Cursor shown() const;
  /// The state of a loader whose order is `identity` in the epoch of cursor().
  State state(const Identity& identity) const;

  /// What has been done with the loader.
  std::shared_ptr<const LoaderUse> use() const { return use_; }

  /// Records that the caller has asked for a pass, and returns that pass's number. Passes that are
  /// opened together, as by zip(), are joined; see joined_pass.h.
  int64_t open_pass();
  /// Records that the caller is done with the pass of that number. `ended` is true if its loop ran
  /// to the end, and false if the caller dropped it early.
  void leave_pass(int64_t pass, bool ended);
  /// The first leg of a pass, or nothing if the pass is empty. A pass starts at the cursor, except
  /// that plain iteration over a sequential order, as in evaluation, starts at 0 unless a load or a
  /// seek came just before. `steps` tells steps() from plain iteration.
  std::optional<Leg> begin_pass(bool steps);
  /// Whether the cursor is still where this leg left it.
  bool owns(int64_t leg) const { return leg == get(owner_); }
  /// Records that the leg has handed out everything before `position`. If the leg no longer owns
  /// the cursor, nothing changes.
  void advance(int64_t leg, int64_t position, bool ended);
  /// Does advance() for a step that may have run on into later epochs. Each epoch has `size`
  /// positions, so position 12 with a size of 10 is position 2 of the next epoch.
  void advance_across(int64_t leg, int64_t position, int64_t size);
  /// The leg that follows `last`, or nothing if the pass is over. `reached` is how far `last` came.
  /// The new leg starts at the cursor, if that is still in the pass's epoch. But if only a nested
  /// evaluation pass has moved the cursor, it is first put back to `reached`.
  std::optional<Leg> follow(const Leg& last, const Cursor& reached);
  /// Ends a pass that begin_pass() gave a leg. `peeked` tells that its caller took a single batch
  /// and left. If that was an evaluation pass inside another pass, the cursor goes back to where it
  /// was, so that a state taken next is that of the outer pass. A pass that a signal's handler has
  /// `interrupted` stays open in a state, since the code after its loop has not run.
  void end_pass(int64_t leg, bool peeked, bool interrupted = false);

  /// Starts `epoch` from 0. But if a load or a seek has put the cursor into this very epoch, and no
  /// batch has been handed out since, that position is kept. Until that batch, an epoch before a
  /// loaded one throws std::invalid_argument.
  void set_epoch(int64_t epoch);
  /// Moves to `position` of an epoch that has `size` positions, and returns that epoch. By default
  /// it is the epoch of the next batch, and the seed stays.
  int64_t seek(int64_t position, int64_t size, std::optional<int64_t> epoch = std::nullopt,
               std::optional<uint64_t> seed = std::nullopt);

  /// Records a change that takes effect with the next batch. The change's own epoch and position
  /// are overwritten with those of that batch. Unless it only repeats the setting in force, the
  /// present leg ends, so that the pass drops what it has fetched ahead.
  void change(Change change);
  /// Does seek(), and records that as a change.
  void jump(int64_t epoch, int64_t position, int64_t size);
  /// Records whether the steps of the leg that has just begun may run on into the next epoch.
  void use_across(bool across);
  /// Returns `read(history)`. The mutex is held meanwhile, so that no change can be added.
  template <typename Read>
  auto with_history(const Read& read) const {
    const std::scoped_lock lock(mutex_);
    return std::invoke(read, history_);
  }
  /// History::text(), History::global_batch() and History::across().
  std::string changes() const { return with_history(&History::text); }
  std::optional<int64_t> steered_batch() const { return with_history(&History::global_batch); }
  bool across(int64_t epoch, int64_t position) const;

  /// The seed that the loader would have after loading `state`.
  uint64_t seed_after(const State& state) const { return explicit_seed_ ? seed() : state.seed; }
  /// Throws std::invalid_argument unless a loader whose order is `identity` can load `state`.
  /// Returns a warning if it can, but its data may be other than the state's.
  /// `samples` stands in for the loader's own digests, which are of no use if the state has other
  /// kernels.
  std::optional<std::string> check(const State& state, const Identity& identity,
                                   const std::optional<std::string>& samples = {}) const;
  /// Takes the seed, the kernels and the cursor of a state that check() has accepted.
  /// `global_batch` is that of a checkpoint, or 0 where it is unknown.
  void load(const State& state, int64_t global_batch);

  /// State::portable, which the loader sets when it is prepared, and which a load changes.
  bool portable() const { return get(portable_); }
  void set_portable(bool portable) { set(portable_, portable); }

  /// Sets the digests by which this loader's states recognize its data; see samples.h.
  void set_sample_digests(std::string samples) { set(samples_, std::move(samples)); }

  /// Gives a new loader that has no explicit seed the one that follows from its place in `family`,
  /// which it has just joined; see implicit_seed.h.
  void take_implicit_seed(ImplicitSeed family);
  /// Whether the next pass keeps the cursor that a load or a seek has set, even in evaluation.
  bool held() const { return get(held_).has_value(); }
  /// Undoes that, and leaves the cursor where it is. A copy of a loader is made by loading a state,
  /// and calls this if the original had not just loaded one.
  void release();

  /// The positions in a step of the last pass or checkpoint; 0 before either.
  int64_t global_batch() const { return get(global_batch_); }
  /// Notes the global batch of a new pass. Returns a warning if this is the first pass after a
  /// checkpoint that was saved with another.
  std::optional<std::string> use_global_batch(int64_t size);

  /// Records that a reducer begins the step at `start`. Until end_step(), a state holds that step's
  /// start, so that a resumed run trains it. If the step fails, states go on holding its start
  /// until the cursor moves. The pass itself is not affected: a caller who goes on to the next step
  /// has chosen to skip this one. Returns whether the journal wants a digest of the step's
  /// gradients.
  bool begin_step(const Cursor& start);
  /// Tells that the reducer has computed the gradients of that step.
  void end_step(const Cursor& start);
  /// While `back` is true, a state holds the start of the last step that has ended. A framework
  /// sets it for a save that comes before its optimizer has used that step's gradients.
  void take_back_step(bool back) { set(taken_back_, back); }
  /// For the last save of a run. If a reducer trains this loader's steps, and the caller has left
  /// its pass with one that it has not trained, this makes a state hold that step's start.
  void give_back_unused_step();
  /// Makes a state hold `trained` in place of the cursor. That is for a program that takes steps
  /// from the loader before it has trained the earlier ones, so that the cursor is ahead of the
  /// model. It lasts until a call with std::nullopt, or until set_epoch(), a seek or a load.
  void lag(std::optional<Cursor> trained) { set(trained_, trained); }
  /// A step may have several backward passes, as in a GAN. If one has succeeded and a later one has
  /// not, a state repeats a step that is partly trained. This returns a warning in that case.
  std::optional<std::string> partial_step_warning() const;

  /// Journal::begin(), for a checkpoint that holds cursor().
  void begin_journal(const JournalName& name, bool writes);
  /// Journal::name().
  void name_journal(uint64_t id);
  /// Journal::expect(). Call it after load().
  void expect_steps(const std::filesystem::path& checkpoint, const std::vector<TrainedStep>& steps);
  /// Takes over the journal of a loader that this one replaces in the middle of a run.
  void take_journal(Progress& other);
  /// Journal::note(), for a step of `slots` micro-batches. It fills in the step's `choices`.
  JournalVerdict note_step(TrainedStep step, int64_t slots);

 private:
  /// These two read and write one member under the mutex.
  template <typename Value>
  Value get(const Value& member) const {
    const std::scoped_lock lock(mutex_);
    return member;
  }
  template <typename Value>
  void set(Value& member, Value value) {
    const std::scoped_lock lock(mutex_);
    member = std::move(value);
  }

  /// Moves the cursor from outside a pass, as a seek does. That ends the present leg, and forgets
  /// which steps a reducer has begun or trained.
  void move_to(const Cursor& cursor);
  /// Starts a leg at the cursor, or returns nothing if that has left `epoch`.
  std::optional<Leg> new_leg(int64_t epoch, bool steps);
  /// Records that the caller's loop has ended, so that a state no longer shows an open pass.
  void close_pass();
  /// The cursor, or the start of the next epoch if a joined pass has ended this one.
  Cursor unless_cut_off() const;
  /// Detaches the latest pass from those that it was joined with. If the end of one of those has
  /// cut it off, this also ends its epoch.
  void leave_joined();

  const bool sequential_;
  const bool explicit_seed_;
  const std::shared_ptr<LoaderUse> use_ = LoaderUse::make();
  mutable std::recursive_mutex mutex_;
  uint64_t seed_;
  Cursor cursor_;
  History history_;
  /// Where a load or a seek put the cursor, until the next batch is handed out.
  std::optional<Cursor> held_;
  bool held_by_load_ = false;
  /// Whether the next pass must yield nothing, because a load or set_epoch() has left the cursor at
  /// the end of an epoch that the caller is about to loop over. Otherwise that loop would get the
  /// next epoch's batches, and the following loop would ask for those again.
  bool next_pass_empty_ = false;
  /// The id of the leg that owns the cursor. A move from outside a pass raises it too, so that no
  /// leg owns the cursor afterwards.
  int64_t owner_ = 0;
  /// The epoch of the latest leg.
  int64_t owners_epoch_ = 0;
  /// A leg with a lower id than this has lost the cursor to a deliberate move, such as a seek, and
  /// must follow it. Any other can only have lost it to a nested evaluation pass, which follow()
  /// undoes.
  int64_t last_move_ = 0;
  /// The first leg of the latest nested evaluation pass, and the cursor that it found.
  std::pair<int64_t, Cursor> displaced_;
  /// The latest pass that was opened, and its number.
  JoinedPass joined_;
  int64_t passes_ = 0;
  std::optional<ImplicitSeed> family_;
  /// See lag().
  std::optional<Cursor> trained_;
  /// Since the cursor last moved: the start of the step that has begun and not ended, and that of
  /// the last step that has ended.
  std::optional<Cursor> untrained_;
  std::optional<Cursor> succeeded_;
  /// The start of the step that was handed out last, until it is trained or its pass goes on.
  std::optional<Cursor> unused_;
  /// Whether the latest leg is one of steps().
  bool hands_out_steps_ = false;
  /// See take_back_step().
  bool taken_back_ = false;
  std::string samples_;
  bool portable_ = false;
  Journal journal_;
  int64_t global_batch_ = 0;
  /// Whether `global_batch_` is a checkpoint's, which no pass has been compared with yet.
  bool global_batch_loaded_ = false;
};

}  // namespace samestep
