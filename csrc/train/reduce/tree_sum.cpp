// A product is rounded before it is added. A fused multiply-add would skip that rounding only where
// two leaves meet on one rank, so the bits would depend on the number of ranks.
#include "train/reduce/tree_sum.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/gpus.h"
#include "base/memory.h"
#include "base/simd.h"
#include "base/tensor_lists.h"
#include "base/threads.h"

namespace samestep {
namespace {

/// Some consecutive elements of a node.
struct Stretch {
  int64_t offset = 0;
  int64_t length = 0;

  at::Tensor of(const at::Tensor& node) const { return node.narrow(0, offset, length); }
};

/// Computes out = weight x leaf + addends[0] + addends[1] + ..., from the left, on the elements of
/// `out` and the addends that `part` names. It works in small blocks, so that each tensor is read
/// from memory once. `out` may be the leaf or an addend. Without a leaf the sum starts from -0, the
/// one number that changes no bit of what is added to it.
template <typename Real>
void fold_on_cpu(const at::Tensor& out, Stretch part, const at::Tensor& leaf, Real weight,
                 const std::vector<at::Tensor>& addends) {
  constexpr int64_t kBlock = 512;
  constexpr int64_t kGrain = 1 << 17;
  auto* const target = out.data_ptr<Real>() + part.offset;
  const Real* const source = leaf.defined() ? leaf.const_data_ptr<Real>() : nullptr;
  c10::SmallVector<const Real*, 8> others;
  for (const at::Tensor& addend : addends) {
    others.push_back(addend.const_data_ptr<Real>() + part.offset);
  }
  const auto work = [&](int64_t begin, int64_t end) {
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
  };
  // Making a view would take longer than adding a small gradient.
  part.length <= kGrain ? work(0, part.length) : for_stretches(part.of(out), kGrain, work);
}

/// fold_on_cpu() for either dtype. If there are addends, `whole` must be the last of them.
void fold(const at::Tensor& whole, Stretch part, const at::Tensor& piece, double weight,
          const std::vector<at::Tensor>& addends) {
  whole.scalar_type() == at::kFloat
      ? fold_on_cpu(whole, part, piece, static_cast<float>(weight), addends)
      : fold_on_cpu(whole, part, piece, weight, addends);
}

/// CPU memory that stays in use for many steps. A large block is mapped apart from the heap. In
/// between short-lived gradients it would leave holes there, which were measured at a third of its
/// own size.
at::Tensor lasting_buffer(int64_t length, const at::TensorOptions& options) {
  const size_t bytes = static_cast<size_t>(length) * options.dtype().itemsize();
  if (bytes < (1 << 20)) {
    return at::zeros({length}, options);
  }
  try {
    auto pages = std::make_shared<ZeroPages>(bytes, /*huge=*/true);
    return at::from_blob(pages->as<void>(), {length}, [pages](void* /*data*/) {}, options);
  } catch (const std::bad_alloc&) {
    fail<c10::OutOfMemoryError>(
        "backward: out of memory for {} bytes of summed gradients. Use more ranks, or fewer "
        "micro-batches in a step.",
        bytes);
  }
}

}  // namespace

Weight::Factor Weight::factor(const at::TensorOptions& options) const {
  for (const Factor& known : *factors) {
    if (known.first.dtype() == options.dtype() && known.first.device() == options.device()) {
      return known;
    }
  }
  if (!on_device.defined()) {
    return factors->emplace_back(at::full({1}, value, options), at::Tensor());
  }
  const at::Tensor there = on_device.to(options.device());
  return factors->emplace_back(there.to(options).view({1}), there.le(0));
}

TreeSum::TreeSum(const std::vector<int64_t>& lengths, at::TensorOptions options)
    : lengths_(lengths), options_(options) {
  // A parameter's gradient is a view of its piece, and kernels choose their sequence of additions
  // by a tensor's alignment. So that must not depend on what else is in the bucket. These many
  // elements are 256 bytes even in a 16-bit dtype, which is the most that cuBLAS looks at.
  constexpr int64_t kAlignment = 128;
  for (int64_t offset = 0; const int64_t length : lengths) {
    offsets_.push_back(offset);
    offset += (length + kAlignment - 1) / kAlignment * kAlignment;
  }
}

void TreeSum::begin(int64_t slots, SlotRange own, int64_t copy_bytes) {
  copy_bytes_ = copy_bytes;
  tree_ = Tree<at::Tensor>(slots);
  left_ = own;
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
  // Fresh CPU memory costs a page fault for every page. On a GPU torch keeps a pool itself, and can
  // lend its memory to activations in the meantime.
  return options_.device().is_cpu() ? pool_.emplace_back(lasting_buffer(length(), options_)).alias()
                                    : at::empty({length()}, options_);
}

bool TreeSum::may_adopt() const {
  // Such a gradient is summed in its own memory, so that even a model of one huge parameter needs
  // no further copy. It is mapped anew in each backward pass anyway, so a pool would save nothing.
  return lengths_.size() == 1 && bytes() >= int64_t{32} << 20;
}

void TreeSum::take_siblings() {
  range_ = {.begin = left_.begin, .end = left_.begin + 1};
  ++left_.begin;
  siblings_ = tree_.take_siblings(range_);
  std::erase_if(siblings_, [](const at::Tensor& sibling) { return !sibling.defined(); });
  // On the CPU the sum overwrites the last sibling, and needs a buffer only if there is none.
  sum_ = siblings_.empty() || !options_.device().is_cpu() ? at::Tensor() : siblings_.back();
}

void TreeSum::skip_to(int64_t slot) {
  while (left_.begin < slot) {
    take_siblings();
    if (sum_.defined() && siblings_.size() > 1) {
      fold(sum_, {.length = length()}, {}, 1, siblings_);
    }
    close();
  }
}

void TreeSum::close() {
  if (!options_.device().is_cpu()) {
    sum_ = weighted_leaf();
    for (const at::Tensor& sibling : siblings_) {
      sum_ = add_nodes(sum_, resident(sibling));
    }
  }
  tree_.push(range_, std::exchange(sum_, {}));
  siblings_.clear();
}

at::Tensor TreeSum::weighted_leaf() {
  const std::vector<at::Tensor> pieces = std::exchange(pieces_, {});
  if (std::ranges::none_of(pieces, &at::Tensor::defined)) {
    return {};
  }
  // No gradient's own memory is kept as a node here: the next replay of a CUDA graph overwrites it.
  at::Tensor leaf = take_buffer();
  const auto [factor, is_zero] = weight_.factor(options_);
  const auto flat = [&](size_t i) { return pieces[i].as_strided({lengths_[i]}, {1}); };
  if (pieces.size() == 1) {
    at::mul_out(leaf, flat(0), factor);
  } else {
    if (!std::ranges::all_of(pieces, &at::Tensor::defined)) {
      leaf.fill_(-0.0);
    }
    Copies copies;
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].defined()) {
        copies.add(piece_of(leaf, i), flat(i));
      }
    }
    copies.run();
    leaf.mul_(factor);
  }
  // A weight of 0 must add nothing, even to a gradient that is NaN.
  return is_zero.defined() ? leaf.masked_fill_(is_zero, -0.0) : leaf;
}

void TreeSum::make_room() {
  std::vector<at::Tensor*> held;
  for (auto& node : tree_.nodes()) {
    if (node.value.defined() && !node.value.is_cpu()) {
      held.push_back(&node.value);
    }
  }
  if (held.size() < 2 || has_room_for(options_.device(), copy_bytes_)) {
    return;
  }
  // The oldest are needed last. The newest stays, and the open leaf becomes the second.
  held.pop_back();
  for (at::Tensor* node : held) {
    *node = at::empty({length()}, options_.device(at::kCPU).pinned_memory(true))
                .copy_(*node, /*non_blocking=*/true);
  }
}

void TreeSum::open(int64_t slot, Weight weight) {
  skip_to(slot);
  take_siblings();
  weight_ = std::move(weight);
  missing_ = lengths_.size();
  if (!options_.device().is_cpu()) {
    pieces_.resize(lengths_.size());
    make_room();
    return;
  }
  // A model that lies partly on the CPU makes the host wait for the GPU anyway.
  weight_.value = weight_.on_device.defined() ? weight_.on_device.item<double>() : weight_.value;
  // Whatever outlives the backward pass is allocated before it. A small block that is allocated
  // during it splits the hole that a gradient has left on the heap, and the next gradient then
  // needs new memory. A buffer's own pages cost nothing until they are written.
  tree_.nodes().reserve(tree_.nodes().size() + 1);
  nodes_.reserve(tree_.nodes().size() + 1);
  if (!sum_.defined() && !may_adopt()) {
    sum_ = take_buffer();
  }
}

bool TreeSum::add(size_t index, at::Tensor piece) {
  if (!options_.device().is_cpu()) {
    pieces_[index] = std::move(piece);
  } else {
    if (piece.defined() && (weight_.value <= 0 || piece.dtype() != options_.dtype())) {
      piece = weight_.value > 0 ? piece.to(options_) : at::Tensor();
    }
    if (!sum_.defined()) {
      // Memory that torch cannot resize is somebody else's, such as an array's.
      const bool adopted = piece.defined() && may_adopt() && piece.use_count() == 1 &&
                           piece.storage().use_count() == 1 && piece.storage().resizable() &&
                           piece.storage().nbytes() == piece.nbytes();
      sum_ = adopted ? piece : take_buffer();
    }
    if (piece.defined() || siblings_.size() != 1) {
      fold(sum_, {.offset = offsets_[index], .length = lengths_[index]}, piece, weight_.value,
           siblings_);
    }
  }
  if (--missing_ == 0) {
    close();
  }
  return missing_ == 0;
}

std::vector<at::Tensor> TreeSum::take_nodes() {
  skip_to(left_.end);
  std::vector<at::Tensor> nodes = std::exchange(nodes_, {});
  for (auto& node : std::exchange(tree_.nodes(), {})) {
    nodes.push_back(std::move(node.value));
  }
  return nodes;
}

at::Tensor TreeSum::resident(const at::Tensor& node) {
  return node.defined() ? node.to(options_.device(), /*non_blocking=*/true)
                        : take_buffer().fill_(-0.0);
}

at::Tensor add_nodes(const at::Tensor& left, const at::Tensor& right) {
  if (left.defined() && right.defined()) {
    return left.add_(right);
  }
  return left.defined() ? left : right;
}

void NodeSum::skip_to(int64_t slot) {
  for (; next_ < slot; ++next_) {
    tree_.add({.begin = next_, .end = next_ + 1}, {}, add_nodes);
  }
}

void NodeSum::add(SlotRange range, at::Tensor node) {
  skip_to(range.begin);
  tree_.add(range, std::move(node), add_nodes);
  next_ = range.end;
}

std::vector<at::Tensor> NodeSum::take_nodes() {
  return transformed(std::exchange(tree_.nodes(), {}), [](const auto& node) { return node.value; });
}

at::Tensor NodeSum::take_root() {
  skip_to(slots_);
  return take_nodes().at(0);
}

}  // namespace samestep
