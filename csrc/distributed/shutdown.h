// Ends backends without hanging. NCCL's orderly shutdown waits for the peers, which after a failure
// may be dead, or stuck in a collective that this rank will never join. An abort waits for nobody,
// but drops what is still under way.
#pragma once

#include <c10/util/Logging.h>

#include <future>

#include "base/error_text.h"
#include "base/lifetime.h"
#include "base/lists.h"
#include "distributed/backends.h"

namespace samestep {

/// Peers that are merely late lose nothing by an abort, as this rank's collectives have ended.
inline constexpr std::chrono::seconds kShutdownTime(20);

/// Aborts the backends unless it is destroyed within the time that a shutdown may take. That ends
/// a shutdown which waits for ever. If this rank has `failed`, it aborts them at once.
class ShutdownTimer : NotCopyable {
 public:
  ShutdownTimer(std::vector<std::shared_ptr<c10d::Backend>> backends, bool failed) {
    timer_ = std::async(
        std::launch::async, [all = std::move(backends), failed, done = done_.get_future()] {
          if (failed || done.wait_for(kShutdownTime) == std::future_status::timeout) {
            // Side by side, since the abort of one NCCL communicator can wait for
            // that of another.
            const auto aborts = transformed(all, [](const auto& backend) {
              return std::async(std::launch::async, [backend] { backend->abort(); });
            });
          }
        });
    if (failed) {
      timer_.wait();
    }
  }

  ~ShutdownTimer() { done_.set_value(); }

 private:
  std::promise<void> done_;
  std::future<void> timer_;
};

/// As share(), for a backend that the library has made. The last copy shuts it down, or aborts it
/// if an exception is on its way out.
inline std::shared_ptr<c10d::Backend> own(const c10::intrusive_ptr<c10d::Backend>& backend) {
  return {backend.get(), [backend](c10d::Backend* /*same*/) {
            try {
              const bool failed = std::uncaught_exceptions() > 0;
              const ShutdownTimer timer({share(backend)}, failed);
              if (!failed) {
                backend->shutdown();
              }
            } catch (const std::exception& error) {
              // A destructor has nobody to throw to, and the work of the group is over.
              LOG(WARNING) << "samestep: a group did not shut down: " << error_text(error);
            }
          }};
}

}  // namespace samestep
