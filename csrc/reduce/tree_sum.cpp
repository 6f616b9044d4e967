// Each rank sums its own slots as far as the tree allows. Then rank r receives slice r of every
// rank's nodes, completes the tree on that slice, and shares the result. So the collectives only
// move bytes, and no backend chooses the sequence of an addition.
//
// A product is rounded before it is added. A fused multiply-add would skip that rounding only where
// two leaves meet on one rank, so the bits would depend on the number of ranks.
#include "reduce/tree_sum.h"

#include <ATen/ops/div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <array>

#include "base/memory.h"
#include "base/simd.h"
#include "runtime/threads.h"

namespace samestep {
namespace {

/// Computes out = weight x leaf + addends[0] + addends[1] + ..., from the left. It works in small
/// blocks, so that each tensor is read from memory once. `out` may be one of the addends. Without a
/// leaf the sum starts from -0, the one number that changes no bit of what is added to it.
template <typename Real>
void fold_on_cpu(const at::Tensor& out, const at::Tensor& leaf, Real weight,
                 const std::vector<at::Tensor>& addends) {
  constexpr int64_t kBlock = 512;
  auto* const target = out.data_ptr<Real>();
  const Real* const source = leaf.defined() ? leaf.const_data_ptr<Real>() : nullptr;
  std::vector<const Real*> others(addends.size());
  std::ranges::transform(addends, others.begin(),
                         [](auto& t) { return t.template data_ptr<Real>(); });
  for_stretches(out, 1 << 17, [&](int64_t begin, int64_t end) {
    with_simd(best_simd(), [&] {
      std::array<Real, kBlock> sum{};
      for (int64_t first = begin; first < end; first += kBlock) {
        const int64_t count = std::min(kBlock, end - first);
        if (source == nullptr) {
          sum.fill(Real{-0.0});
        }
        for (int64_t i = 0; source != nullptr && i < count; ++i) {
          sum[i] = weight * source[first + i];
        }
        for (const Real* other : others) {
          for (int64_t i = 0; i < count; ++i) {
            sum[i] += other[first + i];
          }
        }
        std::copy_n(sum.begin(), count, target + first);
      }
    });
  });
}

/// fold_on_cpu() for any device. If there are addends, `out` must be the last of them.
void fold(const at::Tensor& out, const at::Tensor& leaf, double weight,
          const std::vector<at::Tensor>& addends) {
  const bool single = out.scalar_type() == at::kFloat;
  if (out.is_cpu()) {
    single ? fold_on_cpu(out, leaf, static_cast<float>(weight), addends)
           : fold_on_cpu(out, leaf, weight, addends);
    return;
  }
  const at::Tensor sum = leaf.defined() ? leaf.mul(single ? static_cast<float>(weight) : weight)
                                        : at::full(out.sizes(), -0.0, out.options());
  for (size_t i = 0; i + 1 < addends.size(); ++i) {
    sum.add_(addends[i]);
  }
  addends.empty() ? out.copy_(sum) : out.add_(sum);
}

/// The nodes that `rank` holds once it has added all its slots, and whether each has a value. Every
/// rank can work this out for every other, so the nodes travel without any description.
std::vector<Tree<bool>::Node> nodes_of(const std::vector<bool>& filled, int64_t ranks,
                                       int64_t rank) {
  Tree<bool> tree(std::ssize(filled));
  const SlotRange range = slots_of(std::ssize(filled), ranks, rank);
  for (int64_t slot = range.begin; slot < range.end; ++slot) {
    tree.add({.begin = slot, .end = slot + 1}, filled[static_cast<size_t>(slot)],
             std::logical_or<>());
  }
  return tree.nodes();
}

}  // namespace

TreeSum::TreeSum(const std::vector<int64_t>& lengths, at::TensorOptions options, int64_t ranks)
    : options_(options), ranks_(ranks) {
  for (const int64_t length : lengths) {
    offsets_.push_back(offsets_.back() + length);
  }
  slice_ = std::max<int64_t>(1, (offsets_.back() + ranks - 1) / ranks);
}

void TreeSum::begin(int64_t slots) {
  tree_ = Tree<at::Tensor>(slots);
  // A buffer that is still shared is a result that the caller has kept. Leave it to the caller, so
  // that the pool does not keep it alive later.
  std::erase_if(pool_, [](const at::Tensor& buffer) { return buffer.storage().use_count() > 1; });
}

at::Tensor TreeSum::take_buffer() {
  const auto free = std::ranges::find_if(
      pool_, [](const at::Tensor& buffer) { return buffer.storage().use_count() == 1; });
  if (free != pool_.end()) {
    return free->alias();
  }
  const at::Tensor& buffer = pool_.emplace_back(at::empty({slice_ * ranks_}, options_));
  if (buffer.is_cpu()) {
    prefer_huge_pages(buffer.data_ptr(), buffer.nbytes());
  }
  buffer.slice(0, offsets_.back()).zero_();
  return buffer.alias();
}

void TreeSum::add(int64_t slot, const std::vector<at::Tensor>& pieces, double weight) {
  SlotRange range{.begin = slot, .end = slot + 1};
  std::vector<at::Tensor> siblings = tree_.take_siblings(range);
  std::erase_if(siblings, [](const at::Tensor& sibling) { return !sibling.defined(); });
  // With an empty leaf and at most one sibling that has a value, there is nothing to add up.
  if (pieces.empty() && siblings.size() <= 1) {
    tree_.push(range, siblings.empty() ? at::Tensor() : siblings[0]);
    return;
  }
  // The sum overwrites the last sibling, so a new buffer is needed only if there is none.
  const at::Tensor sum = siblings.empty() ? take_buffer() : siblings.back();
  for (size_t i = 0; i + 1 < offsets_.size(); ++i) {
    const auto cut = [&](const at::Tensor& flat) {
      return flat.slice(0, offsets_[i], offsets_[i + 1]);
    };
    std::vector<at::Tensor> addends(siblings.size());
    std::ranges::transform(siblings, addends.begin(), cut);
    fold(cut(sum), pieces.empty() ? at::Tensor() : pieces[i], weight, addends);
  }
  tree_.push(range, sum);
}

at::Tensor TreeSum::sum_own_slice(const Group& group, const std::vector<bool>& filled) {
  const auto ranks = static_cast<size_t>(ranks_);
  const auto slices = [&](const at::Tensor& flat) { return flat.view({ranks_, slice_}).unbind(); };
  const std::vector<at::Tensor> nothing(ranks, at::empty({0}, options_));
  std::vector<std::vector<Tree<bool>::Node>> nodes;
  size_t rounds = 0;
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    nodes.push_back(nodes_of(filled, ranks_, rank));
    rounds = std::max(rounds, nodes.back().size());
  }
  // In round i every rank sends its node i, if it has one with a value. received[i][r] is this
  // rank's slice of rank r's node i, or is empty.
  std::vector<std::vector<at::Tensor>> received;
  for (size_t i = 0; i < rounds; ++i) {
    const bool sends = i < tree_.nodes().size() && tree_.nodes()[i].value.defined();
    const std::vector<at::Tensor> outgoing = sends ? slices(tree_.nodes()[i].value) : nothing;
    std::vector<at::Tensor>& incoming = received.emplace_back(slices(take_buffer()));
    for (size_t r = 0; r < ranks; ++r) {
      incoming[r] = i < nodes[r].size() && nodes[r][i].value ? incoming[r] : nothing[r];
    }
    all_to_all(group, outgoing, incoming);
    incoming[static_cast<size_t>(group.rank())] = outgoing[static_cast<size_t>(group.rank())];
    bytes_sent_ += static_cast<int64_t>(outgoing[0].nbytes()) * (ranks_ - 1);
  }
  // The ranks' ranges follow each other, so going rank by rank gives the nodes from left to right.
  Tree<at::Tensor> whole(std::ssize(filled));
  for (size_t r = 0; r < ranks; ++r) {
    for (size_t i = 0; i < nodes[r].size(); ++i) {
      whole.add(nodes[r][i].range, received[i][r],
                [](const at::Tensor& left, const at::Tensor& right) {
                  if (left.numel() > 0 && right.numel() > 0) {
                    left.add_(right);
                  }
                  return left.numel() > 0 ? left : right;
                });
    }
  }
  return whole.nodes().at(0).value;
}

std::vector<at::Tensor> TreeSum::finish(const Group& group, const std::vector<bool>& filled,
                                        double divisor) {
  bytes_sent_ = 0;
  // The divisor is a tensor because CUDA divides by a plain number by multiplying with its
  // reciprocal, which rounds differently.
  const at::Tensor by = at::full({}, divisor, options_);
  at::Tensor result = tree_.nodes().empty() ? at::Tensor() : tree_.nodes()[0].value;
  if (ranks_ == 1) {
    result.div_(by);
  } else {
    const at::Tensor sum = sum_own_slice(group, filled);
    result = result.defined() ? result : take_buffer();
    at::Tensor own = result.narrow(0, group.rank() * slice_, slice_);
    at::div_out(own, sum, by);
    share_slices(group, result);
    bytes_sent_ += static_cast<int64_t>(own.nbytes()) * (ranks_ - 1);
  }
  tree_.nodes().clear();
  std::vector<at::Tensor> pieces;
  for (size_t i = 0; i + 1 < offsets_.size(); ++i) {
    pieces.push_back(result.slice(0, offsets_[i], offsets_[i + 1]));
  }
  return pieces;
}

}  // namespace samestep
