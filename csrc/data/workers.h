// Threads that fetch batches ahead of the caller.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "data/fetch.h"

namespace samestep {

class Workers {
 public:
  /// A job and, in time, its outcome. One that its holder drops before it starts never runs.
  struct Ticket {
    Job job;
    bool ready = false;
    detail::AnyBatch batch = nullptr;
    std::exception_ptr error = nullptr;
  };

  /// Threads pin their batches for a CUDA `device`.
  Workers(std::unique_ptr<detail::Source> source, int64_t threads, at::Device device);
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  int64_t threads() const { return std::ssize(threads_); }
  const detail::Source& source() const { return *source_; }

  std::shared_ptr<Ticket> submit(Job job);
  /// Without threads, this is when the job runs.
  detail::AnyBatch wait(Ticket& ticket);
  /// On the caller's thread.
  detail::AnyBatch fetch(const Job& job);

 private:
  void work(detail::Source* own) noexcept;
  void stop();

  std::unique_ptr<detail::Source> source_;
  /// Threads take turns on a dataset that cannot be copied.
  std::mutex source_mutex_;
  std::vector<std::unique_ptr<detail::Source>> copies_;
  at::Device device_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable finished_;
  std::deque<std::weak_ptr<Ticket>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace samestep
