// Implements the queue and the threads of Workers.
#include "data/loader/workers.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

namespace samestep {

Workers::Workers(std::unique_ptr<detail::Source> source, int64_t threads, at::Device device)
    : source_(std::move(source)), device_(device) {
  for (int64_t i = 0; i < threads; ++i) {
    detail::Source* own = copies_.emplace_back(source_->clone()).get();
    threads_.emplace_back([this, own](const std::stop_token& stop) { work(stop, own); });
  }
}

std::shared_ptr<Workers::Ticket> Workers::submit(Job job) {
  auto ticket = std::make_shared<Ticket>(Ticket{.job = std::move(job)});
  if (!threads_.empty()) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(ticket);
    queued_.notify_one();
  }
  return ticket;
}

detail::AnyBatch Workers::wait(Ticket& ticket) {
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

void Workers::serve(Ticket& ticket, detail::Source* own) {
  const std::shared_lock in_one_epoch(epoch_mutex_);
  std::unique_lock in_turn(source_mutex_, std::defer_lock);
  if (own == nullptr) {
    in_turn.lock();
    own = source_.get();
  }
  ticket.batch = fetch_keyed(*own, ticket.job, &ticket.remarks);
}

detail::AnyBatch Workers::replay(const Job& job, Remarks* remarks) {
  if (job.keys.epoch == epoch_) {
    const std::shared_lock in_one_epoch(epoch_mutex_);
    const std::scoped_lock in_turn(source_mutex_);
    return fetch_keyed(*source_, job, remarks);
  }
  const std::scoped_lock alone(epoch_mutex_);
  source_->set_epoch(job.keys.epoch);
  const auto back = c10::make_scope_exit([&] { source_->set_epoch(epoch_); });
  return fetch_keyed(*source_, job, remarks);
}

void Workers::set_epoch(int64_t epoch) {
  if (epoch == epoch_) {
    return;
  }
  const std::scoped_lock alone(epoch_mutex_);
  source_->set_epoch(epoch);
  for (const auto& copy : copies_) {
    if (copy != nullptr) {
      copy->set_epoch(epoch);
    }
  }
  epoch_ = epoch;
}

void Workers::work(const std::stop_token& stop, detail::Source* own) noexcept {
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [&] { return !queue_.empty(); })) {
    const std::shared_ptr<Ticket> ticket = queue_.front().lock();
    queue_.pop_front();
    if (!ticket) {
      continue;
    }
    lock.unlock();
    try {
      // Each thread has its own current CUDA device, which starts as GPU 0. Select this rank's, so
      // that pinning memory does not touch another rank's GPU.
      const c10::DeviceGuard on_device(device_);
      serve(*ticket, own);
      source_->visit(ticket->batch, [&](at::Tensor& tensor) {
        if (device_.is_cuda() && tensor.defined() && tensor.is_cpu() &&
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

}  // namespace samestep
