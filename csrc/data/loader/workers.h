// Declares the threads that fetch batches ahead of the caller.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "data/loader/probe.h"

namespace samestep {

/// A pool of threads that fetch a loader's batches. The caller submits jobs and waits for each by
/// its ticket, so the batches come in the caller's sequence whichever thread finishes first.
class Workers {
 public:
  /// A job and, once `ready` is set, its batch or its error. Dropping the ticket cancels a job that
  /// has not started.
  struct Ticket {
    Job job;
    Remarks remarks = {};
    bool ready = false;
    detail::AnyBatch batch = nullptr;
    std::exception_ptr error = nullptr;
  };

  /// Starts `threads` threads, which may be 0. If `device` is a CUDA device, they put their batches
  /// in pinned memory, so that the copy to the device need not block.
  Workers(std::unique_ptr<detail::Source> source, int64_t threads, at::Device device);

  int64_t threads() const { return std::ssize(threads_); }
  const detail::Source& source() const { return *source_; }

  /// Source::stream() of the original dataset.
  std::unique_ptr<detail::Stream> stream() { return source_->stream(); }

  /// probe() of the original dataset. Call it before any job is submitted.
  std::optional<std::string> probe(const Job& job) { return samestep::probe(*source_, job); }

  /// Queues a job, and returns at once.
  std::shared_ptr<Ticket> submit(Job job);

  /// Waits for a ticket's job, and returns its batch or throws its error. Call it once for each
  /// ticket. If there are no threads, this call fetches the batch itself.
  detail::AnyBatch wait(Ticket& ticket);

  /// Fetches a batch from the original dataset on the calling thread, without using the queue. The
  /// dataset is in the job's epoch meanwhile.
  detail::AnyBatch replay(const Job& job, Remarks* remarks = nullptr);

  /// Calls set_epoch() on the dataset and its copies, if `epoch` is not the last one. It waits for
  /// the jobs that have started.
  void set_epoch(int64_t epoch);

 private:
  /// Does a ticket's job on `own`, or on the original dataset if that is null.
  void serve(Ticket& ticket, detail::Source* own);
  /// The loop of one thread. `own` is its copy of the dataset, or null if none could be made.
  void work(const std::stop_token& stop, detail::Source* own) noexcept;

  std::unique_ptr<detail::Source> source_;
  /// Guards fetching from `source_`. If the dataset cannot be copied, the threads and the caller
  /// all take turns on it.
  std::mutex source_mutex_;
  std::vector<std::unique_ptr<detail::Source>> copies_;
  /// Copies of a dataset may share its epoch, so nothing is fetched while that changes.
  std::shared_mutex epoch_mutex_;
  int64_t epoch_ = 0;
  at::Device device_;
  /// Guards `queue_` and each ticket's `ready`.
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::condition_variable finished_;
  /// The jobs that have not started. The pointers are weak, so that dropped tickets are skipped.
  std::deque<std::weak_ptr<Ticket>> queue_;
  /// They come last, so that they are destroyed first. That waits for the jobs that have started.
  std::vector<std::jthread> threads_;
};

}  // namespace samestep
