// Declares the threads that fetch batches ahead of the caller.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "data/loader/probe.h"
#include "determinism/kernels/portable/choice.h"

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
  Workers(std::unique_ptr<detail::Source> source, int64_t threads, at::Device device)
      : source_(std::move(source)), device_(device) {
    // A guard that came later would otherwise change torch's kernels while the threads run them.
    if (threads > 0) {
      install_portable_kernels();
    }
    for (int64_t i = 0; i < threads; ++i) {
      detail::Source* own = copies_.emplace_back(source_->clone()).get();
      threads_.emplace_back([this, own](const std::stop_token& stop) { work(stop, own); });
    }
  }

  int64_t threads() const { return std::ssize(threads_); }
  const detail::Source& source() const { return *source_; }

  /// Source::stream() of the original dataset.
  std::unique_ptr<detail::Stream> stream() { return source_->stream(); }

  /// probe() of the original dataset. Call it before any job is submitted.
  std::optional<std::string> probe(const Job& job) { return samestep::probe(*source_, job); }

  /// Queues a job, and returns at once.
  std::shared_ptr<Ticket> submit(Job job) {
    auto ticket = std::make_shared<Ticket>(Ticket{.job = std::move(job)});
    if (!threads_.empty()) {
      const std::scoped_lock lock(mutex_);
      queue_.push_back(ticket);
      queued_.notify_one();
    }
    return ticket;
  }

  /// Waits for a ticket's job, and returns its batch or throws its error. Call it once for each
  /// ticket. If there are no threads, this call fetches the batch itself.
  detail::AnyBatch wait(Ticket& ticket) {
    if (threads_.empty()) {
      serve(ticket, nullptr);
      return std::move(ticket.batch);
    }
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return ticket.ready; });
    if (ticket.error) {
      std::rethrow_exception(std::exchange(ticket.error, nullptr));
    }
    return std::move(ticket.batch);
  }

  /// Fetches a batch from the original dataset on the calling thread, without using the queue. The
  /// dataset is in the job's epoch meanwhile.
  detail::AnyBatch replay(const Job& job, Remarks* remarks = nullptr) {
    if (job.keys.epoch == epoch_) {
      const std::shared_lock in_one_epoch(epoch_mutex_);
      const std::scoped_lock in_turn(source_mutex_);
      return fetch_keyed(*source_, job, remarks);
    }
    const std::scoped_lock alone(epoch_mutex_);
    const OwnKernels kernels(fetch_kernels(job.portable));
    source_->set_epoch(job.keys.epoch);
    const auto back = c10::make_scope_exit([&] { source_->set_epoch(epoch_); });
    return fetch_keyed(*source_, job, remarks);
  }

  /// Calls set_epoch() on the dataset and its copies, if `epoch` is not the last one. It waits for
  /// the jobs that have started. `portable` is as in a Job.
  void set_epoch(int64_t epoch, bool portable) {
    if (epoch == epoch_) {
      return;
    }
    const std::scoped_lock alone(epoch_mutex_);
    const OwnKernels kernels(fetch_kernels(portable));
    source_->set_epoch(epoch);
    for (const auto& copy : copies_) {
      if (copy != nullptr) {
        copy->set_epoch(epoch);
      }
    }
    epoch_ = epoch;
  }

 private:
  /// Does a ticket's job on `own`, or on the original dataset if that is null.
  void serve(Ticket& ticket, detail::Source* own) {
    const std::shared_lock in_one_epoch(epoch_mutex_);
    std::unique_lock in_turn(source_mutex_, std::defer_lock);
    if (own == nullptr) {
      in_turn.lock();
      own = source_.get();
    }
    ticket.batch = fetch_keyed(*own, ticket.job, &ticket.remarks);
  }

  /// The loop of one thread. `own` is its copy of the dataset, or null if none could be made.
  void work(const std::stop_token& stop, detail::Source* own) noexcept {
    std::unique_lock lock(mutex_);
    while (queued_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      const std::shared_ptr<Ticket> ticket = queue_.front().lock();
      queue_.pop_front();
      if (!ticket) {
        continue;
      }
      lock.unlock();
      try {
        // Each thread has its own current GPU, which starts as GPU 0. Select this rank's,
        // so that pinning memory does not touch another rank's GPU.
        const c10::DeviceGuard on_device(device_);
        serve(*ticket, own);
        source_->visit(ticket->batch, [&](at::Tensor& tensor) {
          if (!device_.is_cpu() && !device_.is_meta() && tensor.defined() && tensor.is_cpu() &&
              tensor.layout() == at::kStrided) {
            tensor = tensor.pin_memory();
          }
        });
      } catch (...) {
        ticket->error = std::current_exception();
      }
      lock.lock();
      ticket->ready = true;
      finished_.notify_all();
    }
  }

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
