// Completes the summation tree of tree.h across ranks. Each rank has summed its own slots as far as
// the tree allows, which leaves it with a few nodes, each a flat tensor. The ranks that add their
// nodes together are called peers. Every node is cut into one slice for each peer. Peer number p
// receives slice p of every peer's nodes, completes the tree on that slice, and shares the result.
//
// That is a reduce-scatter and an all-gather, except that the collectives only move bytes. So no
// backend chooses the sequence of an addition.
#pragma once

#include <ATen/ops/empty.h>

#include "distributed/collectives.h"
#include "train/reduce/tree_sum.h"

namespace samestep {

/// The tensors of one all_to_all(). Set to(r) to what rank r is to get, and from(r) to memory for
/// what it sends, and then call deliver(). Nothing travels where they are left empty.
struct Parcels {
  Parcels(const Group& group, const at::TensorOptions& options)
      : outgoing(static_cast<size_t>(group.size()), at::empty({0}, options)), incoming(outgoing) {}

  at::Tensor& to(int64_t rank) { return outgoing[static_cast<size_t>(rank)]; }
  at::Tensor& from(int64_t rank) { return incoming[static_cast<size_t>(rank)]; }

  /// Collective. Returns the bytes that have left this rank. What a rank sends to itself is not
  /// copied: from() then gives the very tensor that to() was set to.
  int64_t deliver(const Group& group, int channel = 0) {
    from(group.rank()) = to(group.rank());
    if (group.size() > 1) {
      all_to_all(group, outgoing, incoming, channel);
    }
    size_t bytes = 0;
    for (const at::Tensor& parcel : outgoing) {
      bytes += parcel.nbytes();
    }
    return static_cast<int64_t>(bytes - to(group.rank()).nbytes());
  }

  std::vector<at::Tensor> outgoing;
  std::vector<at::Tensor> incoming;
};

/// Some ranks that add their nodes together, this one among them. add_slices() and all_gather() are
/// collective over the whole group, and return the bytes that this rank has sent.
struct Peers {
  /// The ranks whose numbers differ from this one's by a multiple of `stride`. With 6 ranks and a
  /// stride of 2, ranks 1, 3 and 5 are each other's peers 0, 1 and 2.
  static Peers column(const Group& group, int64_t stride) {
    return {.group = group,
            .first = group.rank() % stride,
            .stride = stride,
            .count = group.size() / stride};
  }
  /// The ranks of this one's row, if the group is cut into rows of `count`.
  static Peers row(const Group& group, int64_t count) {
    return {.group = group, .first = group.rank() / count * count, .count = count};
  }

  Group group;
  /// The rank of peer 0, the distance between two peers' ranks, and the number of peers.
  int64_t first = 0;
  int64_t stride = 1;
  int64_t count = 1;
  /// See all_to_all().
  int channel = 0;

  int64_t own() const { return (group.rank() - first) / stride; }
  int64_t rank_of(int64_t peer) const { return first + (peer * stride); }
  /// This rank's slice of a flat tensor.
  at::Tensor own_slice(const at::Tensor& whole) const {
    return whole.tensor_split(count)[static_cast<size_t>(own())];
  }

  /// Adds this rank's slice of all peers' nodes to `sum`. `ranges[p]` has the slots that each node
  /// of peer p covers. `nodes` are this rank's, and have `length` elements each. `most` is the
  /// most nodes that any rank of the group has, since all must make equally many calls.
  ///
  /// If `room` is defined, each slice from another peer is received into one of its rows, and the
  /// sum may overwrite this rank's own slice of `nodes`. Otherwise all slices get new memory, that
  /// one too, so that `sum` does not keep a whole node alive.
  int64_t add_slices(NodeSum& sum, const std::vector<std::vector<SlotRange>>& ranges, size_t most,
                     const std::vector<at::Tensor>& nodes, int64_t length,
                     const at::TensorOptions& options, const at::Tensor& room = {}) const {
    // That is the length of this rank's piece from tensor_split().
    const int64_t slice = (length + count - 1 - own()) / count;
    // In turn i, every peer sends its node i, if it has one.
    std::vector turns(most, Parcels(group, options));
    int64_t sent = 0;
    for (int64_t used = 0; Parcels& parcels : turns) {
      const auto i = static_cast<size_t>(&parcels - turns.data());
      // `slices` is not read in a turn for which this rank has no node.
      const auto slices = i < nodes.size() ? nodes[i].tensor_split(count) : nodes;
      for (int64_t peer = 0; peer < count; ++peer) {
        if (i < nodes.size()) {
          const at::Tensor& part = slices[static_cast<size_t>(peer)];
          parcels.to(rank_of(peer)) = peer == own() && !room.defined() ? part.clone() : part;
        }
        if (i < ranges[static_cast<size_t>(peer)].size() && peer != own()) {
          parcels.from(rank_of(peer)) =
              room.defined() ? room[used++].narrow(0, 0, slice) : at::empty({slice}, options);
        }
      }
      sent += parcels.deliver(group, channel);
    }
    // The peers' ranges follow each other, so going peer by peer gives the nodes from left to
    // right.
    for (int64_t peer = 0; peer < count; ++peer) {
      for (size_t i = 0; const SlotRange range : ranges[static_cast<size_t>(peer)]) {
        sum.add(range, turns[i++].from(rank_of(peer)));
      }
    }
    return sent;
  }

  /// Fills `whole` with all peers' slices, of which it has this rank's own already.
  int64_t all_gather(const at::Tensor& whole) const {
    const std::vector<at::Tensor> slices = whole.tensor_split(count);
    const at::Tensor& mine = slices[static_cast<size_t>(own())];
    Parcels parcels(group, whole.options());
    for (int64_t peer = 0; peer < count; ++peer) {
      parcels.to(rank_of(peer)) = mine;
      parcels.from(rank_of(peer)) = slices[static_cast<size_t>(peer)];
    }
    return parcels.deliver(group, channel);
  }
};

}  // namespace samestep
