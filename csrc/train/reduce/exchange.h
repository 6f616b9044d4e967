// Completes the summation tree across ranks while the backward pass goes on. The parameters are
// grouped into buckets, as in DDP, and each bucket is sent once its gradients are complete. peers.h
// has the algorithm; this file adds the memory, the threads and the GPU streams.
#pragma once

#include <ATen/ops/div.h>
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

/// One stage of completing the tree; see peers.h.
struct ExchangeStage {
  Peers peers;
  /// The slots of each peer's nodes. Every rank can work them out for every other, so the nodes
  /// travel without any description.
  std::vector<std::vector<SlotRange>> ranges = {};
  /// The first slot of the first peer, and the most nodes that any rank of the group has.
  int64_t first_slot = 0;
  size_t most = 0;
};

/// The stages in which ranks complete the tree, if each `together` in a row share a machine.
///
/// Links between machines are the slow ones. So the ranks of a machine first join their nodes as
/// far as the tree allows, each for one slice. Only those joined slices travel between machines,
/// and the results come back in the reverse sequence. Each byte then leaves a machine once on the
/// way there and once on the way back, as in a ring.
inline std::vector<ExchangeStage> exchange_stages(const Group& group, int64_t slots,
                                                  int64_t together) {
  std::vector<ExchangeStage> stages;
  for (const Peers& peers : {Peers::row(group, together), Peers::column(group, together)}) {
    // A peer stands for so many ranks, whose nodes an earlier stage has joined.
    const int64_t ranks = peers.stride;
    const auto slots_from = [&](int64_t rank) {
      const int64_t first = rank / ranks * ranks;
      return SlotRange{.begin = slots_of(slots, group.size(), first).begin,
                       .end = slots_of(slots, group.size(), first + ranks - 1).end};
    };
    ExchangeStage stage{.peers = peers, .first_slot = slots_from(peers.first).begin};
    for (int64_t peer = 0; peer < peers.count; ++peer) {
      stage.ranges.push_back(node_ranges(slots, slots_from(peers.rank_of(peer))));
    }
    for (int64_t rank = 0; rank < group.size(); rank += ranks) {
      stage.most = std::max(stage.most, node_ranges(slots, slots_from(rank)).size());
    }
    if (peers.count > 1) {
      stages.push_back(std::move(stage));
    }
  }
  return stages;
}

/// One step's exchange. Call start(), then send() for each bucket in sequence, and then finish().
///
/// The sizes of the messages depend only on the buckets' sizes and the numbers of slots and ranks.
/// So a rank that fails on the way can still do its part by calling finish(), and report its
/// failure afterwards.
class Exchange : NotCopyable {
 public:
  /// Allocates all the memory that the exchange needs, and communicates nothing. `together` is as
  /// for exchange_stages().
  Exchange(Group group, int64_t slots, int64_t together, const std::vector<const TreeSum*>& buckets)
      : group_(std::move(group)),
        slots_(slots),
        stages_(exchange_stages(group_, slots, together)),
        own_nodes_(node_ranges(slots, slots_of(slots, group_.size(), group_.rank())).size()) {
    for (const TreeSum* sum : buckets) {
      const at::TensorOptions& options = sum->options();
      auto space = std::ranges::find_if(spaces_, [&](const Workspace& known) {
        return known.options.dtype() == options.dtype() &&
               known.options.device() == options.device();
      });
      if (space == spaces_.end()) {
        space = spaces_.insert(space, {.options = options});
      }
      const int64_t most =
          bucket_bytes(options.device()) / static_cast<int64_t>(options.dtype().itemsize());
      space->stretch = std::max(space->stretch, std::min(sum->length(), most));
      buckets_.push_back(
          {.length = sum->length(), .space = static_cast<size_t>(space - spaces_.begin())});
    }
    for (Workspace& space : spaces_) {
      // A single rank sends nothing, so it needs none of this.
      if (group_.size() == 1) {
        break;
      }
      const auto channels =
          static_cast<int64_t>(blocks_the_host(group_, space.options.device()) ? kChannels : 1);
      for (int64_t slice = space.stretch; const ExchangeStage& stage : stages_) {
        slice = (slice + stage.peers.count - 1) / stage.peers.count;
        const int64_t nodes = std::ranges::distance(stage.ranges | std::views::join);
        space.received.push_back(at::empty({channels, nodes, slice}, space.options));
      }
      const auto rows = static_cast<int64_t>(std::max<size_t>(own_nodes_, 1));
      space.spare = at::empty({channels, rows, space.stretch}, space.options);
      space.stream = side_stream(space.options.device());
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
  void start(const at::Tensor& divisor) {
    started_ = true;
    // The divisor is a tensor on the bucket's device, because CUDA divides by a plain number by
    // multiplying with its reciprocal, which rounds differently.
    for (Workspace& space : spaces_) {
      space.divisor = divisor.to(space.options);
    }
  }
  bool started() const { return started_; }
  /// How many buckets have been sent.
  size_t sent() const { return sent_; }

  /// Collective. Starts the next bucket on its way, and returns without waiting for other ranks.
  /// `nodes` are those of TreeSum::take_nodes(), and get overwritten. After finish(), `result`
  /// holds the tree's root divided by the divisor. It may be the same tensor as one of the nodes,
  /// and on a single rank it must be.
  void send(std::vector<at::Tensor> nodes, at::Tensor result) {
    Bucket& bucket = buckets_.at(sent_);
    bucket.nodes = std::move(nodes);
    bucket.result = std::move(result);
    if (const auto& stream = spaces_[bucket.space].stream) {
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
    for (const Workspace& space : spaces_) {
      if (space.stream) {
        order_streams(*space.stream, current_stream(space.stream->device()));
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
    /// An index into `spaces_`.
    size_t space = 0;
    std::vector<at::Tensor> nodes = {};
    at::Tensor result = {};
  };

  /// What the buckets of one device and dtype share.
  struct Workspace {
    at::TensorOptions options;
    /// The most elements that travel at a time.
    int64_t stretch = 0;
    /// For each stage and channel, the matrix into which this rank receives its slices. It has a
    /// row for each node of each peer.
    std::vector<at::Tensor> received = {};
    /// For each channel, a row for each of this rank's nodes. It stands in for a node that is empty
    /// or on the host, and for everything if this rank has failed.
    at::Tensor spare = {};
    at::Tensor divisor = {};
    /// On a GPU, the stream on which the exchange runs beside the backward pass.
    std::optional<c10::Stream> stream = std::nullopt;
  };

  /// Whether a thread of the bucket's channel sends it, and not the caller of send(). Threads are
  /// needed only where a collective would block the backward pass, which NCCL's does not.
  bool threaded(const Bucket& bucket) const {
    // A lone bucket is complete only when the backward pass is, so there is nothing to overlap
    // with.
    return group_.size() > 1 && buckets_.size() > 1 &&
           blocks_the_host(group_, spaces_[bucket.space].options.device());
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
    const Workspace& space = spaces_[bucket.space];
    const c10::OptionalStreamGuard beside(space.stream);
    if (group_.size() == 1) {
      if (bucket.result.defined()) {
        bucket.result.div_(space.divisor);
      }
      return;
    }
    const int64_t channel = static_cast<int64_t>(index) % space.spare.size(0);
    for (int64_t begin = 0; begin < bucket.length; begin += space.stretch) {
      const int64_t length = std::min(space.stretch, bucket.length - begin);
      const auto cut = [&](const at::Tensor& whole, size_t row) {
        at::Tensor part = whole.defined() ? whole.narrow(0, begin, length) : whole;
        if (part.defined() && part.device() == space.options.device()) {
          return part;
        }
        const at::Tensor spare =
            space.spare[channel][static_cast<int64_t>(row)].narrow(0, 0, length);
        return part.defined() ? spare.copy_(part, /*non_blocking=*/true) : spare.fill_(-0.0);
      };
      std::vector<at::Tensor> nodes = bucket.nodes;
      // A rank that has failed has no nodes, and sends empty ones.
      nodes.resize(own_nodes_);
      for (size_t i = 0; i < nodes.size(); ++i) {
        nodes[i] = cut(nodes[i], i);
      }
      complete(0, space, channel, nodes, cut(bucket.result, 0));
    }
  }

  /// Goes through the stages from `number` on, after which `mean` holds the root over the divisor.
  void complete(size_t number, const Workspace& space, int64_t channel,
                const std::vector<at::Tensor>& nodes, at::Tensor mean) {
    if (number == stages_.size()) {
      at::div_out(mean, nodes.at(0), space.divisor);
      return;
    }
    const ExchangeStage& stage = stages_[number];
    Peers peers = stage.peers;
    peers.channel = static_cast<int>(channel);
    NodeSum sum(slots_, stage.first_slot);
    bytes_sent_ += peers.add_slices(sum, stage.ranges, stage.most, nodes, mean.numel(),
                                    space.options, space.received[number][channel]);
    complete(number + 1, space, channel, sum.take_nodes(), peers.own_slice(mean));
    bytes_sent_ += peers.all_gather(mean);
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
  std::vector<ExchangeStage> stages_;
  size_t own_nodes_;
  std::vector<Workspace> spaces_;
  std::vector<Bucket> buckets_;
  bool started_ = false;
  /// `mutex_` guards `stopping_`, and `sent_`, through which send() hands buckets to the threads.
  std::mutex mutex_;
  std::condition_variable handed_;
  size_t sent_ = 0;
  bool stopping_ = false;
  std::atomic<int64_t> bytes_sent_ = 0;
  std::vector<std::future<void>> threads_;
};

}  // namespace samestep
