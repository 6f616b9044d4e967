// Joins the passes that a program goes through together, as in `for a, b in zip(long, short)`.
//
// The shorter loader ends that loop, and leaves the longer one in the middle of its epoch. A pass
// normally continues from the cursor, so the next such loop would get only the rest of that epoch,
// and might end too soon. So when one of the joined passes ends, it cuts the others off: their
// epochs count as ended too.
#pragma once

#include <atomic>
#include <memory>

namespace samestep {

/// One pass among those that a thread has opened before any of them handed out a batch.
class JoinedPass {
 public:
  /// A pass that is joined with no other.
  JoinedPass() = default;

  /// Opens a pass. It is joined with the one that this thread opened last, unless a pass of that
  /// group has already been used or has ended.
  static JoinedPass open() {
    static thread_local std::shared_ptr<Shared> latest;
    if (!latest || latest->started || latest->ended) {
      latest = std::make_shared<Shared>();
    }
    JoinedPass pass;
    pass.shared_ = latest;
    return pass;
  }

  /// Records that the program takes or trains a batch of this pass. If a joined pass has already
  /// ended, the program is evidently going on without that one, as with cycle() or zip_longest().
  /// This pass then leaves the group, and is not cut off.
  void use() {
    used_ = true;
    if (shared_ && shared_->ended) {
      shared_.reset();
    } else if (shared_) {
      shared_->started = true;
    }
  }

  /// Tells that the pass has come to its end.
  void end() {
    if (shared_) {
      shared_->empty = !used_;
      shared_->ended = true;
      shared_.reset();
    }
  }

  /// Whether the end of a joined pass has ended this one's epoch. A pass that was never used is cut
  /// off only by an empty one. That happens in a run that resumes on the last batch of the loop:
  /// the shorter loader's pass is empty, so zip() may stop before it asks the longer one for a
  /// batch.
  bool is_cut_off() const { return shared_ && shared_->ended && (used_ || shared_->empty); }

 private:
  /// What a group of joined passes shares: whether any has been used, whether any has ended, and
  /// whether that one ended without having been used.
  struct Shared {
    std::atomic<bool> started = false;
    std::atomic<bool> ended = false;
    std::atomic<bool> empty = false;
  };

  std::shared_ptr<Shared> shared_;
  bool used_ = false;
};

}  // namespace samestep
