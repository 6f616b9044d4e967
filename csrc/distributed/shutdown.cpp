#include "distributed/shutdown.h"

#include <c10/util/Logging.h>

#include "base/error_text.h"
#include "base/lists.h"

namespace samestep {
namespace {

/// Peers that are merely late lose nothing by an abort, as this rank's collectives have ended.
constexpr std::chrono::seconds kShutdownTime(20);

}  // namespace

ShutdownTimer::ShutdownTimer(std::vector<std::shared_ptr<c10d::Backend>> backends, bool failed) {
  timer_ = std::async(std::launch::async,
                      [all = std::move(backends), failed, done = done_.get_future()] {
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

ShutdownTimer::~ShutdownTimer() {
  done_.set_value();
}

std::shared_ptr<c10d::Backend> own(const c10::intrusive_ptr<c10d::Backend>& backend) {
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
