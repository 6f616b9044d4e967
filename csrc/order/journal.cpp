// Writes, reads and compares the notes of a journal. docs/formats.md gives their layout.
#include "order/journal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <fstream>

#include "base/error.h"
#include "base/hash.h"
#include "base/links.h"

namespace samestep {
namespace {

constexpr const char* kJournalSuffix = ".journal";

/// A step as it lies in the file. The check ties it to its checkpoint, its loader and its number,
/// so the file needs no header, and a checkpoint's loaders can all append to it.
struct Note {
  TrainedStep step;
  uint64_t check = 0;
};
static_assert(sizeof(Note) == 48);

uint64_t check_of(const TrainedStep& step, const JournalName& name, int64_t number) {
  const uint64_t owner = absorb(absorb(0, name.id), hash_text(name.loader));
  return absorb(absorb(owner, static_cast<uint64_t>(number)), hash_bytes(&step, sizeof step));
}

/// Says how a step differs from the one that was noted, or is empty if it does not.
std::string difference(const TrainedStep& own, const TrainedStep& noted) {
  if (own.epoch != noted.epoch || own.position != noted.position) {
    return text("that run trained epoch {}, position {} there", noted.epoch, noted.position);
  }
  const bool both_nan = std::isnan(own.loss) && std::isnan(noted.loss);
  if (std::bit_cast<uint64_t>(own.loss) != std::bit_cast<uint64_t>(noted.loss) && !both_nan) {
    return text("its loss is {}, and that run's was {}", own.loss, noted.loss);
  }
  const bool digested = own.gradients != 0 && noted.gradients != 0;
  return digested && own.gradients != noted.gradients ? "its gradients differ" : "";
}

}  // namespace

std::vector<TrainedStep> read_journal(const JournalName& name) {
  // This leaves room for 64 loaders, and keeps a huge file of something else from being read.
  constexpr int64_t kMostNotes = 64 * Journal::kMostSteps;
  std::vector<TrainedStep> steps;
  for (std::filesystem::path path : links_from(name.checkpoint)) {
    std::error_code ignored;
    path += kJournalSuffix;
    if (!steps.empty() || !std::filesystem::is_regular_file(path, ignored)) {
      continue;
    }
    std::ifstream in(path, std::ios::binary);
    Note note;
    for (int64_t i = 0; i < kMostNotes && in.read(reinterpret_cast<char*>(&note), sizeof note);
         ++i) {
      if (note.check == check_of(note.step, name, std::ssize(steps))) {
        steps.push_back(note.step);
      }
    }
  }
  return steps;
}

void remove_journal(const std::filesystem::path& checkpoint) {
  unlink((links_from(checkpoint).back() += kJournalSuffix).c_str());
}

Journal::File::~File() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

void Journal::File::append(const TrainedStep& step) {
  const Note note{.step = step, .check = check_of(step, name_, steps_++)};
  waiting_.append(reinterpret_cast<const char*>(&note), sizeof note);
  // A checkpoint that has been renamed or removed gets no journal. The journal takes the
  // checkpoint's mode, so that it is no less private.
  if (struct stat saved{}; descriptor_ < 0 && stat(name_.checkpoint.c_str(), &saved) == 0) {
    descriptor_ = open((name_.checkpoint.string() + kJournalSuffix).c_str(),
                       O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK,
                       (saved.st_mode & 0666) | S_IWUSR);
  }
  if (descriptor_ >= 0) {
    // After a failed write, a reader finds no later note of this loader, which is as it should be.
    std::ignore = write(descriptor_, waiting_.data(), waiting_.size());
    waiting_.clear();
  }
}

void Journal::begin(const JournalName& name, int64_t epoch, int64_t position, bool writes) {
  undigested_ = kDigestedSteps;
  if (!writes) {
    return;
  }
  // The program may change its directory, or point a link elsewhere, before the next step.
  JournalName fixed = name;
  fixed.checkpoint = std::filesystem::absolute(links_from(name.checkpoint).back());
  files_.remove_if([&](const File& file) {
    return file.name().checkpoint == fixed.checkpoint || file.steps() >= kLeastSteps;
  });
  // A program that saves often and never trains must not collect journals without end.
  if (std::ssize(files_) > 2 * kLeastSteps) {
    files_.pop_front();
  }
  File& file = files_.emplace_back(std::move(fixed));
  for (const TrainedStep& step : latest_) {
    if (step.epoch == epoch && step.position == position) {
      file.append(step);
    }
  }
}

void Journal::expect(const std::filesystem::path& checkpoint,
                     const std::vector<TrainedStep>& steps) {
  loaded_ = checkpoint;
  expected_.assign(steps.begin(), steps.end());
  matched_ = 0;
  undigested_ = steps.empty() ? 0 : kDigestedSteps;
}

JournalVerdict Journal::note(const TrainedStep& step) {
  undigested_ = std::max<int64_t>(undigested_ - 1, 0);
  if (!latest_.empty() &&
      (latest_[0].epoch != step.epoch || latest_[0].position != step.position)) {
    latest_.clear();
  }
  if (std::ssize(latest_) < kMostSteps) {
    latest_.push_back(step);
  }
  for (auto file = files_.begin(); file != files_.end();) {
    file->append(step);
    const int64_t most = std::next(file) == files_.end() ? kMostSteps : kLeastSteps;
    file = file->steps() >= most ? files_.erase(file) : std::next(file);
  }
  return expected_.empty() ? JournalVerdict() : compare(step);
}

JournalVerdict Journal::compare(const TrainedStep& step) {
  const TrainedStep noted = expected_.front();
  expected_.pop_front();
  // One of the two runs has taken another course on purpose.
  if (step.choices != noted.choices) {
    expected_.clear();
    return {};
  }
  if (const std::string how = difference(step, noted); !how.empty()) {
    expected_.clear();
    return {.departed = text(
                "samestep: this run departs from the one that saved {} at epoch {}, position {}, "
                "which is step {} after the checkpoint: {}. So the checkpoint lacks something that "
                "training depends on, or the program has changed. Save all that changes during "
                "training, with a state_dict(). If you meant the change, nothing is wrong.",
                printable(loaded_.string()), step.epoch, step.position, matched_ + 1, how)};
  }
  ++matched_;
  if (!expected_.empty()) {
    return {};
  }
  return {.verified = text("samestep: the resume from {} is verified: this run has repeated, bit "
                           "for bit, the {} that the saved run noted after it.",
                           printable(loaded_.string()),
                           matched_ == 1 ? "step" : text("{} steps", matched_))};
}

}  // namespace samestep
