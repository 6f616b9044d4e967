// The C++ Checkpointer: its thread, its signals and its folder on disk. The rules that it shares
// with Python's are in save_schedule.h and run_folder.h.
#include <samestep/train/checkpoint/checkpointer.h>

#include <csignal>
#include <iostream>

#include "base/error_text.h"
#include "data/loader/loader_core.h"
#include "train/checkpoint/objects.h"
#include "train/checkpoint/resume.h"
#include "train/checkpoint/run_folder.h"
#include "train/checkpoint/save_schedule.h"
#include "train/checkpoint/unsaved.h"
#include "train/reduce/open_step.h"

namespace samestep {
namespace {

constexpr std::string_view kCheckpointer = "Checkpointer";

std::atomic<int> received_signal = 0;

}  // namespace

/// Makes SIGTERM and SIGUSR1 only set `received_signal`, for as long as it lives.
// NOLINTNEXTLINE(misc-use-internal-linkage): Checkpointer::Run, which is external, holds one.
class NotedSignals : NotCopyable {
 public:
  NotedSignals() {
    received_signal = 0;
    struct sigaction noting{};
    static std::atomic<pid_t> owner;
    owner = getpid();
    noting.sa_handler = [](int number) {
      received_signal = number;
      // A forked child has this handler too, but nothing that would act on the flag.
      if (getpid() != owner) {
        std::ignore = std::signal(number, SIG_DFL);
        std::ignore = std::raise(number);
      }
    };
    noting.sa_flags = SA_RESTART;
    for (auto& [number, before] : before_) {
      sigaction(number, &noting, &before);
    }
  }

  ~NotedSignals() {
    for (const auto& [number, before] : before_) {
      sigaction(number, &before, nullptr);
    }
  }

 private:
  std::array<std::pair<int, struct sigaction>, 2> before_{{{SIGTERM, {}}, {SIGUSR1, {}}}};
};

namespace {

/// Throws Preempted. If nothing catches that, C++ would abort, and a scheduler would see a crash.
[[noreturn]] void throw_preempted(int64_t signal) {
  static const std::terminate_handler before = std::set_terminate([] {
    try {
      if (const std::exception_ptr uncaught = std::current_exception()) {
        std::rethrow_exception(uncaught);
      }
    } catch (const Preempted& preempted) {
      std::cout.flush();
      std::ignore = std::fflush(nullptr);
      std::_Exit(preempted.status);
    } catch (...) {  // NOLINT(bugprone-empty-catch): any other is for the earlier handler.
    }
    before();
  });
  received_signal = 0;
  // NOLINTNEXTLINE(*-exception-baseclass): a handler for errors must not take it for one.
  throw Preempted{.status = 128 + static_cast<int>(signal)};
}

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.push_back(entry.path().filename());
  }
  return names;
}

SaveSchedule schedule_of(const Group& group, const CheckpointerOptions& options) {
  if (const auto* steps = std::get_if<int64_t>(&options.every)) {
    return {group, *steps, 0};
  }
  return {group, 0, std::chrono::duration<double>(std::get<1>(options.every)).count()};
}

}  // namespace

struct Checkpointer::Run {
  void resume();
  /// Collective. Loads all objects, but for those that the program has added since the save.
  void load(Entries& entries, const std::filesystem::path& path) const;
  /// Notes it in `error` if the run has trained with something that would not be saved.
  void look_for_unsaved();
  /// Collective. Starts a save, after the one before it has ended.
  void begin_save();
  /// What the thread does.
  uint64_t write(const Draft& draft, int64_t steps) const;
  /// Waits that long for the write, and takes its result if it has ended.
  void collect(std::chrono::seconds patience);
  /// Collective. Waits for the write, and throws on all ranks if it has failed.
  void wait();
  OwnNews news();
  /// Collective.
  void follow(const Decision& decision);

  std::filesystem::path folder;
  Group group;
  Objects objects;
  std::optional<int64_t> keep;
  bool check;
  SaveSchedule schedule;
  std::optional<NotedSignals> signals = std::nullopt;
  std::set<int64_t> damaged = {};
  HostMemory memory = {};
  UnsavedLoaders unsaved = {};
  bool parameters_checked = false;
  /// The error of a write or of look_for_unsaved(), until the ranks have thrown it.
  std::exception_ptr error = nullptr;
  /// Gives the checkpoint's checksum. Only rank 0 writes.
  std::future<uint64_t> writing = {};
};

void Checkpointer::Run::resume() {
  std::vector<int64_t> found;
  together(group, kCheckpointer, [&] {
    if (group.rank() == 0) {
      require_writable(folder / checkpoint_name(0));
      found = checkpoints_among(names_in(folder));
    }
  });
  found = gather_values(group, kCheckpointer, found)[0];
  std::vector<std::string> reasons;
  for (const int64_t steps : found) {
    const std::filesystem::path path = folder / checkpoint_name(steps);
    std::optional<ProgressLine> line(std::in_place, checkpoint_name(steps), group.rank() == 0);
    Entries entries;
    try {
      entries = read_together(group, path);
    } catch (const std::invalid_argument& damage) {
      if (!is_damage(damage.what())) {
        throw;
      }
      damaged.insert(steps);
      reasons.emplace_back(damage.what());
      continue;
    }
    load(entries, path);
    schedule.note_resume(steps);
    line.reset();
    if (group.rank() == 0) {
      std::clog << resumed_line(path, entries.texts["run"]) + '\n';
    }
    break;
  }
  if (!reasons.empty()) {
    warn_of(passed_over(reasons, reasons.size() < found.size()));
  }
}

void Checkpointer::Run::load(Entries& entries, const std::filesystem::path& path) const {
  const auto names = transformed(objects, [](const auto& named) { return named.first; });
  const std::vector<std::string> added = added_since(entries, {names.begin(), names.end()});
  Objects saved = objects;
  for (const std::string& name : added) {
    saved.erase(name);
  }
  load_entries(entries, path, group, saved, {}, /*of_run=*/true);
  if (!added.empty()) {
    warn_of(added_warning(added));
  }
}

void Checkpointer::Run::look_for_unsaved() try {
  // Only rank 0's objects are saved. The others learn of its error as of a write that has failed.
  if (!check || group.rank() > 0) {
    return;
  }
  if (!parameters_checked) {
    require_parameters_saved(objects);
    parameters_checked = true;
  }
  if (unsaved.look()) {
    own_tensors(objects);
    unsaved.require_saved();
  }
} catch (const std::exception&) {
  error = std::current_exception();
}

uint64_t Checkpointer::Run::write(const Draft& draft, int64_t steps) const {
  const std::filesystem::path path = folder / checkpoint_name(steps);
  const Written written = draft.write(Group(), path);
  std::clog << saved_line(path, written) + '\n';
  for (const std::string& name : outdated(names_in(folder), steps, keep, damaged)) {
    // One that cannot be removed only takes space, and is tried again after the next save.
    std::error_code ignored;
    std::filesystem::remove_all(folder / name, ignored);
  }
  return written.checksum;
}

void Checkpointer::Run::collect(std::chrono::seconds patience) {
  if (!writing.valid() || writing.wait_for(patience) != std::future_status::ready) {
    return;
  }
  try {
    const uint64_t checksum = writing.get();
    for (const auto& [name, loader] : loaders_among(objects)) {
      loader->progress->name_journal(checksum);
    }
  } catch (const std::exception&) {
    error = std::current_exception();
  }
}

void Checkpointer::Run::wait() {
  const ProgressLine line("the last save", writing.valid());
  // The ranks meet every second, since a write may take longer than the group's timeout.
  for (bool busy = true; busy; busy = schedule.maximum(writing.valid() ? 1 : 0) > 0) {
    collect(std::chrono::seconds(1));
  }
  if (schedule.maximum(error ? 1 : 0) > 0) {
    schedule.note_failure();
    together(group, kCheckpointer, [&] {
      if (error) {
        std::rethrow_exception(std::exchange(error, nullptr));
      }
    });
  }
}

void Checkpointer::Run::begin_save() {
  wait();
  Draft draft = draft_of(group, objects, {}, /*of_run=*/true);
  std::vector<std::string> models;
  for (const auto& [name, object] : objects) {
    if (std::holds_alternative<torch::nn::Module*>(object) ||
        std::holds_alternative<torch::jit::Module*>(object)) {
      models.push_back(name);
    }
  }
  together(group, kCheckpointer, [&] { draft.set_apart(memory, models); });
  const int64_t steps = schedule.begin_save();
  damaged.erase(steps);
  if (group.rank() == 0) {
    writing = std::async(std::launch::async, &Run::write, this, std::move(draft), steps);
  }
  after_save(folder / checkpoint_name(steps), kIdComesLater, group, objects);
}

OwnNews Checkpointer::Run::news() {
  require<std::logic_error>(
      OpenStep::find({}) == nullptr,
      "Checkpointer: a reducer's step is under way. Call this after the optimizer has stepped.");
  collect(std::chrono::seconds(0));
  return {.signal = received_signal, .writing = writing.valid(), .failed = error != nullptr};
}

void Checkpointer::Run::follow(const Decision& decision) {
  if (decision.save) {
    begin_save();
  }
  if (decision.failed || decision.signal != 0) {
    wait();
  }
  if (decision.signal != 0) {
    throw_preempted(decision.signal);
  }
}

Checkpointer::Checkpointer(const std::filesystem::path& folder, const Group& group, Objects objects,
                           const CheckpointerOptions& options) {
  check_objects(kCheckpointer, objects);
  require_local(kCheckpointer, folder);
  in_range(kCheckpointer, "keep", options.keep.value_or(1), 1, kMaxSize);
  // NOLINTNEXTLINE(modernize-make-unique): Run is an aggregate that cannot be moved.
  run_.reset(new Run{.folder = std::filesystem::absolute(folder),
                     .group = group,
                     .objects = std::move(objects),
                     .keep = options.keep,
                     .check = options.check,
                     .schedule = schedule_of(group, options)});
  for (const auto& [name, loader] : loaders_among(run_->objects)) {
    run_->unsaved.note_saved(*loader->progress);
  }
  run_->signals.emplace();
  run_->resume();
}

Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;

Checkpointer::~Checkpointer() try {
  if (run_) {
    // The loaders may be gone already, so the journal is left alone.
    if (run_->writing.valid()) {
      run_->writing.get();
    }
    if (run_->error) {
      std::rethrow_exception(run_->error);
    }
  }
} catch (const std::exception& error) {
  std::clog << "samestep: the last checkpoint was not saved: " << error.what() << '\n';
  return;
}

void Checkpointer::step() {
  run_->look_for_unsaved();
  run_->follow(run_->schedule.end_step(run_->news()));
}

void Checkpointer::save() {
  run_->news();
  run_->look_for_unsaved();
  run_->begin_save();
  run_->wait();
}

void Checkpointer::finish() {
  for (const auto& [name, loader] : loaders_among(run_->objects)) {
    loader->progress->give_back_unused_step();
  }
  run_->follow(run_->schedule.end_run(run_->news()));
  run_->wait();
  run_->signals.reset();
  // This signal came during the last save.
  if (const int64_t signal = run_->schedule.maximum(received_signal); signal != 0) {
    throw_preempted(signal);
  }
}

int64_t Checkpointer::steps() const {
  return run_->schedule.steps();
}

}  // namespace samestep
