// Completes the summation tree across ranks while the backward pass goes on. The parameters are
// grouped into buckets, as in DDP, and each bucket is sent once its gradients are complete. peers.h
// has the algorithm; this file adds the memory, the threads and the GPU streams.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include <condition_variable>
#include <future>

#include "base/lifetime.h"
#include "base/streams.h"
#include "base/threads.h"
#include "base/unobserved.h"
#include "distributed/collectives.h"
#include "train/reduce/peers.h"
#include "train/reduce/tree_sum.h"

namespace samestep {

/// The most bytes in a bucket, and the most that travel at a time. A parameter that is larger gets
/// a bucket to itself, which travels in several stretches. Small buckets leave little to send once
/// the backward pass has ended. A GPU's links need larger ones.
inline int64_t bucket_bytes(at::Device device) {
  return (device.is_cpu() ? int64_t{4} : int64_t{32}) << 20;
}

/// One step's exchange. Call start(), then send() for each bucket in sequence, and then finish().
///
/// The sizes of the messages depend only on the buckets' sizes and the numbers of slots and ranks.
/// So a rank that fails on the way can still do its part by calling finish(), and report its
/// failure afterwards.
class Exchange : NotCopyable {
 public:
  /// Allocates all the memory that the exchange needs, and communicates nothing.
  Exchange(Group group, int64_t slots, const std::vector<const TreeSum*>& buckets)
      : group_(std::move(group)), slots_(slots) {
    int64_t nodes = 0;
    for (int64_t rank = 0; rank < group_.size(); ++rank) {
      ranges_.push_back(node_ranges(slots, slots_of(slots, group_.size(), rank)));
      nodes += std::ssize(ranges_.back());
    }
    for (const TreeSum* sum : buckets) {
      const at::TensorOptions& options = sum->options();
      auto place = std::ranges::find_if(places_, [&](const Place& known) {
        return known.options.dtype() == options.dtype() &&
               known.options.device() == options.device();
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
      // A single rank sends nothing, so it needs none of this.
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

  ~Exchange() { stop(); }

  /// Lets send() begin. All ranks must have agreed on the buckets. `divisor` is the float64 scalar
  /// by which the sums are divided, which is normally the total of the micro-batches' weights.
  void start(at::Tensor divisor) { divisor_ = std::move(divisor); }
  bool started() const { return divisor_.defined(); }
  /// How many buckets have been sent.
  size_t sent() const { return sent_; }

  /// Collective. Starts the next bucket on its way, and returns without waiting for other ranks.
  /// `nodes` are this rank's nodes of the tree, and get overwritten. After finish(), `result` holds
  /// the tree's root divided by the divisor. It may be the same tensor as the first node, and on a
  /// single rank it must be.
  void send(std::vector<at::Tensor> nodes, at::Tensor result) {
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

  /// Collective. Waits until all buckets have been exchanged; on a GPU it is the current stream
  /// that waits. If this rank has failed before it sent them all, the rest are sent with
  /// meaningless bytes, so that the other ranks do not wait for ever.
  void finish() {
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

  /// The bytes that this rank has sent, once finish() has returned.
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// The buckets alternate between two threads, each with its own channel of all_to_all(). So one
  /// keeps the link busy while the other adds.
  static constexpr size_t kChannels = 2;

  struct Bucket {
    int64_t length = 0;
    /// An index into `places_`.
    size_t place = 0;
    std::vector<at::Tensor> nodes = {};
    at::Tensor result = {};
  };

  /// What the buckets of one device and dtype share.
  struct Place {
    at::TensorOptions options;
    /// The most elements that travel at a time.
    int64_t stretch = 0;
    /// For each channel, the matrix into which this rank receives its slices. It has a row for each
    /// node of each rank.
    std::vector<at::Tensor> landings = {};
    /// A row for each channel, which stands in for the nodes and the result if this rank has
    /// failed.
    at::Tensor junk = {};
    /// On a GPU, the stream on which the exchange runs beside the backward pass.
    std::optional<c10::Stream> stream = std::nullopt;
  };

  /// Whether a thread of the bucket's channel sends it, and not the caller of send(). Threads are
  /// needed only where a collective would block the backward pass, which NCCL's does not.
  bool threaded(const Bucket& bucket) const {
    // A lone bucket is complete only when the backward pass is, so there is nothing to overlap
    // with.
    return group_.size() > 1 && buckets_.size() > 1 &&
           blocks_the_host(group_, places_[bucket.place].options.device());
  }

  /// The loop of a channel's thread.
  void serve(size_t channel) {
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

  /// Exchanges a bucket, a stretch at a time.
  void exchange(size_t index) {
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
      // A rank that has failed has no nodes. cut() turns these undefined ones into junk.
      nodes.resize(ranges_[static_cast<size_t>(group_.rank())].size());
      NodeSum sum(slots_);
      bytes_sent_ += peers.add_slices(sum, ranges_, transformed(nodes, cut), length, place.options,
                                      place.landings[channel]);
      bytes_sent_ += peers.share_mean(sum, divisor, cut(bucket.result));
    }
  }

  /// Ends the threads, each after the bucket that it is at.
  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    handed_.notify_all();
    // A future of std::async waits for its thread as it is destroyed.
    threads_.clear();
  }

  Group group_;
  int64_t slots_;
  /// The slots of each rank's nodes. Every rank can work them out for every other, so the nodes
  /// travel without any description.
  std::vector<std::vector<SlotRange>> ranges_;
  std::vector<Place> places_;
  std::vector<Bucket> buckets_;
  at::Tensor divisor_;
  /// `mutex_` guards `stopping_`, and `sent_`, through which send() hands buckets to the threads.
  std::mutex mutex_;
  std::condition_variable handed_;
  size_t sent_ = 0;
  bool stopping_ = false;
  std::atomic<int64_t> bytes_sent_ = 0;
  std::vector<std::future<void>> threads_;
};

}  // namespace samestep
