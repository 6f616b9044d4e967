// Completes the tree across ranks, a bucket of gradients at a time, while the backward pass goes
// on.
#pragma once

#include <c10/core/Stream.h>

#include <condition_variable>
#include <future>

#include "base/lifetime.h"
#include "distributed/collectives.h"
#include "train/reduce/tree_sum.h"

namespace samestep {

/// The bytes that a bucket holds, unless it has a single parameter, and that travel at a time.
/// Small buckets leave little to send once the backward pass has ended. A GPU's links need larger
/// ones.
inline int64_t bucket_bytes(at::Device device) {
  return (device.is_cpu() ? int64_t{4} : int64_t{32}) << 20;
}

/// One step's exchange. What travels depends only on the buckets' sizes and the numbers of slots
/// and ranks. So a rank that fails on the way can still do its part, and report its failure
/// afterwards.
class Exchange : NotCopyable {
 public:
  /// Allocates all the memory that the exchange needs, and communicates nothing.
  Exchange(Group group, int64_t slots, const std::vector<const TreeSum*>& buckets);
  ~Exchange();

  /// Lets send() begin. All ranks must have agreed on the buckets. `divisor` is a float64 scalar.
  void start(at::Tensor divisor) { divisor_ = std::move(divisor); }
  bool started() const { return divisor_.defined(); }
  /// How many buckets have been sent.
  size_t sent() const { return sent_; }

  /// Collective. Starts the next bucket on its way, and returns without waiting for other ranks.
  /// `nodes` are this rank's, and get overwritten. After finish(), `result` holds the root divided
  /// by the divisor. It may be the first node.
  void send(std::vector<at::Tensor> nodes, at::Tensor result);
  /// Collective. Sends meaningless bytes for the buckets that are left, and waits for all. On a GPU
  /// it is the current stream that waits.
  void finish();

  /// The bytes that this rank has sent, once finish() has returned.
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// Two threads take turns, so that one keeps the link busy while the other adds.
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
    /// For each channel, a row for each node of any rank, in which this rank receives its slice.
    std::vector<at::Tensor> landings = {};
    /// Stands in for the nodes and the result of a rank that has failed.
    at::Tensor junk = {};
    /// On a GPU, the stream on which the exchange runs beside the backward pass.
    std::optional<c10::Stream> stream = std::nullopt;
  };

  /// Whether a thread of the bucket's channel sends it, and not the caller of send().
  bool threaded(const Bucket& bucket) const;
  /// The loop of a channel's thread.
  void serve(size_t channel);
  /// Exchanges a bucket, a stretch at a time.
  void exchange(size_t index);
  /// Ends the threads, each after the bucket that it is at.
  void stop();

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
