// The journal, by which a resumed run checks itself. After a save, a run notes each step that it
// trains in the file PATH.journal. A run that resumes from PATH takes those steps again, and
// compares them with the notes. That finds any state which the checkpoint lacks, whatever it is.
//
// A journal is only evidence. If it is missing, cut short or cannot be written, nothing fails.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/lifetime.h"

namespace samestep {

/// What is noted of one backward pass of a reducer. None of it depends on the number of ranks.
struct TrainedStep {
  int64_t epoch = 0;
  int64_t position = 0;
  /// A digest of what the program has chosen on purpose: the global batch and the recorded changes.
  uint64_t choices = 0;
  double loss = 0;
  /// A digest of the gradients, or 0 if none was taken.
  uint64_t gradients = 0;
};

/// Names the notes that belong to one loader of one checkpoint.
struct JournalName {
  std::filesystem::path checkpoint;
  /// Tells this checkpoint from others that have had its path. For ours it is the checksum.
  uint64_t id = 0;
  std::string loader;
};

/// What a comparison has found. At most one is set, and only once after a load.
struct JournalVerdict {
  /// A line for the log, once all notes have matched.
  std::optional<std::string> verified = std::nullopt;
  /// A warning, at the first step that does not match.
  std::optional<std::string> departed = std::nullopt;
};

/// The steps in a journal, up to the first that is missing or damaged.
std::vector<TrainedStep> read_journal(const JournalName& name);

/// Removes the journal of a checkpoint that has just been replaced.
void remove_journal(const std::filesystem::path& checkpoint);

/// One loader's notes. Every rank keeps one, and only one rank writes. It is not thread-safe.
class Journal {
 public:
  /// The first so many steps after a save or a load get a digest of their gradients.
  static constexpr int64_t kDigestedSteps = 3;
  /// The most steps that a checkpoint's journal holds.
  static constexpr int64_t kMostSteps = 1000;
  /// A later save ends a journal, but not before it holds so many steps.
  static constexpr int64_t kLeastSteps = 8;

  /// Starts the journal of a checkpoint whose cursor is at `position` of `epoch`. That may be the
  /// start of the step which was noted last, and the journal then begins with that step.
  void begin(const JournalName& name, int64_t epoch, int64_t position, bool writes);
  /// Makes the next steps be compared with `steps`, which are from the journal of `checkpoint`.
  void expect(const std::filesystem::path& checkpoint, const std::vector<TrainedStep>& steps);

  /// Whether the next step should come with a digest of its gradients. It is equal on all ranks.
  bool wants_gradients() const { return undigested_ > 0; }
  /// Appends a step to the open journals, and compares it with the one that is expected.
  JournalVerdict note(const TrainedStep& step);

 private:
  /// A journal that is being written. Its file is made with its first step.
  class File : NotCopyable {
   public:
    explicit File(JournalName name) : name_(std::move(name)) {}
    ~File();

    void append(const TrainedStep& step);
    const JournalName& name() const { return name_; }
    int64_t steps() const { return steps_; }

   private:
    JournalName name_;
    int descriptor_ = -1;
    int64_t steps_ = 0;
    /// The notes that wait for the checkpoint, which a framework may be writing in the background.
    std::string waiting_;
  };

  JournalVerdict compare(const TrainedStep& step);

  /// The oldest comes first.
  std::list<File> files_;
  /// The notes of the latest step, which may have had several backward passes.
  std::vector<TrainedStep> latest_;
  /// How many of the next steps are to get a digest of their gradients.
  int64_t undigested_ = 0;
  /// The checkpoint that was loaded, those of its steps that are still to come, and how many have
  /// matched.
  std::filesystem::path loaded_;
  std::deque<TrainedStep> expected_;
  int64_t matched_ = 0;
};

}  // namespace samestep
