// Ends backends without hanging. NCCL's orderly shutdown waits for the peers, which after a failure
// may be dead, or stuck in a collective that this rank will never join. An abort waits for nobody,
// but drops what is still under way.
#pragma once

#include <future>

#include "base/lifetime.h"
#include "distributed/backends.h"

namespace samestep {

/// Aborts the backends unless it is destroyed within the time that a shutdown may take. That ends
/// a shutdown which waits for ever. If this rank has `failed`, it aborts them at once.
class ShutdownTimer : NotCopyable {
 public:
  ShutdownTimer(std::vector<std::shared_ptr<c10d::Backend>> backends, bool failed);
  ~ShutdownTimer();

 private:
  std::promise<void> done_;
  std::future<void> timer_;
};

/// As share(), for a backend that the library has made. The last copy shuts it down, or aborts it
/// if an exception is on its way out.
std::shared_ptr<c10d::Backend> own(const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace samestep
