#include "train/reduce/exchange.h"

#include <c10/core/StreamGuard.h>

#include "base/streams.h"
#include "base/threads.h"
#include "base/unobserved.h"
#include "train/reduce/peers.h"

namespace samestep {

Exchange::Exchange(Group group, int64_t slots, const std::vector<const TreeSum*>& buckets)
    : group_(std::move(group)), slots_(slots) {
  int64_t nodes = 0;
  for (int64_t rank = 0; rank < group_.size(); ++rank) {
    ranges_.push_back(node_ranges(slots, slots_of(slots, group_.size(), rank)));
    nodes += std::ssize(ranges_.back());
  }
  for (const TreeSum* sum : buckets) {
    const at::TensorOptions& options = sum->options();
    auto place = std::ranges::find_if(places_, [&](const Place& known) {
      return known.options.dtype() == options.dtype() && known.options.device() == options.device();
    });
    if (place == places_.end()) {
      place = places_.insert(place, {.options = options});
    }
    const int64_t most =
        bucket_bytes(options.device()) / static_cast<int64_t>(options.dtype().itemsize());
    place->stretch = std::max(place->stretch, std::min(sum->length(), most));
    buckets_.push_back(
        {.length = sum->length(), .place = static_cast<size_t>(place - places_.begin())});
  }
  for (Place& place : places_) {
    if (group_.size() == 1) {
      break;
    }
    const int64_t slice = (place.stretch + group_.size() - 1) / group_.size();
    place.landings = at::empty({kChannels, nodes, slice}, place.options).unbind();
    place.junk = at::empty({kChannels, place.stretch}, place.options);
    place.stream = side_stream(place.options.device());
  }
  const bool any = std::ranges::any_of(buckets_, [&](const Bucket& b) { return threaded(b); });
  try {
    for (size_t channel = 0; any && channel < kChannels; ++channel) {
      threads_.push_back(std::async(std::launch::async, [this, channel] { serve(channel); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Exchange::~Exchange() {
  stop();
}

void Exchange::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  handed_.notify_all();
  // A future of std::async waits for its thread as it is destroyed.
  threads_.clear();
}

bool Exchange::threaded(const Bucket& bucket) const {
  // A lone bucket is complete only when the backward pass is, so there is nothing to overlap with.
  return group_.size() > 1 && buckets_.size() > 1 &&
         blocks_the_host(group_, places_[bucket.place].options.device());
}

void Exchange::send(std::vector<at::Tensor> nodes, at::Tensor result) {
  Bucket& bucket = buckets_.at(sent_);
  bucket.nodes = std::move(nodes);
  bucket.result = std::move(result);
  if (const auto& stream = places_[bucket.place].stream) {
    order_streams(current_stream(stream->device()), *stream);
  }
  {
    const std::scoped_lock lock(mutex_);
    ++sent_;
  }
  handed_.notify_all();
  if (!threaded(bucket)) {
    exchange(sent_ - 1);
  }
}

void Exchange::serve(size_t channel) {
  const OneThread one_thread;
  for (size_t index = channel; index < buckets_.size(); index += kChannels) {
    {
      std::unique_lock lock(mutex_);
      handed_.wait(lock, [&] { return stopping_ || sent_ > index; });
      if (stopping_) {
        return;
      }
    }
    if (threaded(buckets_[index])) {
      exchange(index);
    }
  }
}

void Exchange::exchange(size_t index) {
  const Unobserved unobserved;
  const Bucket& bucket = buckets_[index];
  const Place& place = places_[bucket.place];
  const c10::OptionalStreamGuard beside(place.stream);
  // The divisor is a tensor on the bucket's device, because CUDA divides by a plain number by
  // multiplying with its reciprocal, which rounds differently.
  const at::Tensor divisor = divisor_.to(place.options);
  if (group_.size() == 1) {
    if (bucket.result.defined()) {
      bucket.result.div_(divisor);
    }
    return;
  }
  const size_t channel = index % kChannels;
  const Peers peers{.group = group_, .channel = static_cast<int>(channel)};
  for (int64_t begin = 0; begin < bucket.length; begin += place.stretch) {
    const int64_t length = std::min(place.stretch, bucket.length - begin);
    const auto cut = [&](const at::Tensor& whole) {
      return whole.defined() ? whole.narrow(0, begin, length)
                             : place.junk[static_cast<int64_t>(channel)].narrow(0, 0, length);
    };
    std::vector<at::Tensor> nodes = bucket.nodes;
    nodes.resize(ranges_[static_cast<size_t>(group_.rank())].size());
    NodeSum sum(slots_);
    bytes_sent_ += peers.add_slices(sum, ranges_, transformed(nodes, cut), length, place.options,
                                    place.landings[channel]);
    bytes_sent_ += peers.share_mean(sum, divisor, cut(bucket.result));
  }
}

void Exchange::finish() {
  while (sent_ < buckets_.size()) {
    send({}, {});
  }
  for (std::future<void>& thread : threads_) {
    thread.get();
  }
  for (const Place& place : places_) {
    if (place.stream) {
      order_streams(*place.stream, current_stream(place.stream->device()));
    }
  }
}

}  // namespace samestep
