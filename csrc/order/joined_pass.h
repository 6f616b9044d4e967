// Joins the passes that a program goes through together, as with zip(). The shorter one ends the
// loop. If the longer went on from its cursor next time, that loop would be cut short by it.
#pragma once

#include <atomic>
#include <memory>

namespace samestep {

/// One pass among those that a thread has opened before any of them handed out a batch.
class JoinedPass {
 public:
  /// A pass that is joined with no other.
  JoinedPass() = default;

  /// Opens a pass.
  static JoinedPass open() {
    static thread_local std::shared_ptr<Shared> latest;
    if (!latest || latest->started || latest->ended) {
      latest = std::make_shared<Shared>();
    }
    JoinedPass pass;
    pass.shared_ = latest;
    return pass;
  }

  /// Tells that the program takes or trains a batch. If it does so after another pass has ended, as
  /// with cycle() or zip_longest(), this one does not depend on that.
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

  /// Whether the end of another pass has ended this one's epoch. One that was never used is ended
  /// only by an empty pass, which stands for the end of the loop in a resumed run.
  bool is_cut_off() const { return shared_ && shared_->ended && (used_ || shared_->empty); }

 private:
  struct Shared {
    std::atomic<bool> started = false;
    std::atomic<bool> ended = false;
    std::atomic<bool> empty = false;
  };

  std::shared_ptr<Shared> shared_;
  bool used_ = false;
};

}  // namespace samestep
