// A product is rounded before it is added. A fused multiply-add would skip that rounding only where
// two leaves meet on one rank, so the bits would depend on the number of ranks.
#include "train/reduce/tree_sum.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/memory.h"
#include "base/simd.h"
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

/// fold_on_cpu() for any device and weight. If there are addends, `whole` must be the last of them.
void fold(const at::Tensor& whole, Stretch part, const at::Tensor& piece, const Weight& weight,
          const std::vector<at::Tensor>& addends) {
  const bool single = whole.scalar_type() == at::kFloat;
  if (whole.is_cpu() && !weight.on_device.defined()) {
    single ? fold_on_cpu(whole, part, piece, static_cast<float>(weight.value), addends)
           : fold_on_cpu(whole, part, piece, weight.value, addends);
    return;
  }
  const at::Tensor out = part.of(whole);
  const at::Tensor leaf = piece.defined() ? piece.as_strided({part.length}, {1}) : piece;
  at::Tensor sum;
  if (!leaf.defined()) {
    sum = at::full(out.sizes(), -0.0, out.options());
  } else if (weight.on_device.defined()) {
    // A weight of 0 must add nothing, even to a gradient that is NaN.
    const at::Tensor there = weight.on_device.to(out.device());
    sum = at::where(there.gt(0), leaf.mul(there.to(out.scalar_type())), -0.0);
  } else {
    sum = leaf.mul(single ? static_cast<float>(weight.value) : weight.value);
  }
  for (size_t i = 0; i + 1 < addends.size(); ++i) {
    sum.add_(part.of(addends[i]));
  }
  addends.empty() ? out.copy_(sum) : out.add_(sum);
}

/// CPU memory that stays in use for many steps. A large block is mapped apart from the heap. In
/// between short-lived gradients it would leave holes there, which were measured at a third of its
/// own size.
at::Tensor lasting_buffer(int64_t length, const at::TensorOptions& options) {
  const size_t bytes = static_cast<size_t>(length) * options.dtype().itemsize();
  if (bytes < (1 << 20)) {
    return at::empty({length}, options);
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

TreeSum::TreeSum(const std::vector<int64_t>& lengths, at::TensorOptions options)
    : options_(options) {
  for (const int64_t length : lengths) {
    offsets_.push_back(offsets_.back() + length);
  }
}

void TreeSum::begin(int64_t slots, SlotRange own) {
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
  constexpr size_t kAdoptedBytes = size_t{32} << 20;
  return offsets_.size() == 2 &&
         static_cast<size_t>(length()) * options_.dtype().itemsize() >= kAdoptedBytes;
}

void TreeSum::take_siblings() {
  range_ = {.begin = left_.begin, .end = left_.begin + 1};
  ++left_.begin;
  siblings_ = tree_.take_siblings(range_);
  std::erase_if(siblings_, [](const at::Tensor& sibling) { return !sibling.defined(); });
  // The sum overwrites the last sibling, so it needs a buffer of its own only if there is none.
  sum_ = siblings_.empty() ? at::Tensor() : siblings_.back();
}

void TreeSum::skip_to(int64_t slot) {
  while (left_.begin < slot) {
    take_siblings();
    if (siblings_.size() > 1) {
      fold(sum_, {.length = length()}, {}, {}, siblings_);
    }
    tree_.push(range_, std::exchange(sum_, {}));
    siblings_.clear();
  }
}

void TreeSum::open(int64_t slot, Weight weight) {
  skip_to(slot);
  take_siblings();
  weight_ = std::move(weight);
  missing_ = offsets_.size() - 1;
  // Whatever outlives the backward pass is allocated before it. A small block that is allocated
  // during it splits the hole that a gradient has left on the heap, and the next gradient then
  // needs new memory. A buffer's own pages cost nothing until they are written.
  tree_.nodes().reserve(tree_.nodes().size() + 1);
  nodes_.reserve(tree_.nodes().size() + 1);
  if (!sum_.defined() && options_.device().is_cpu() && !may_adopt()) {
    sum_ = take_buffer();
  }
}

bool TreeSum::add(size_t index, const at::Tensor& piece) {
  if (!sum_.defined()) {
    const bool adopted = piece.defined() && may_adopt() && piece.use_count() == 1 &&
                         piece.storage().use_count() == 1 &&
                         piece.storage().nbytes() == piece.nbytes();
    sum_ = adopted ? piece : take_buffer();
  }
  if (piece.defined() || siblings_.size() != 1) {
    fold(sum_, {.offset = offsets_[index], .length = length_of(index)}, piece, weight_, siblings_);
  }
  if (--missing_ == 0) {
    tree_.push(range_, std::exchange(sum_, {}));
    siblings_.clear();
  }
  return missing_ == 0;
}

std::vector<at::Tensor> TreeSum::take_nodes() {
  skip_to(left_.end);
  std::vector<at::Tensor> nodes = std::exchange(nodes_, {});
  for (auto& node : std::exchange(tree_.nodes(), {})) {
    nodes.push_back(node.value.defined() ? std::move(node.value) : take_buffer().fill_(-0.0));
  }
  return nodes;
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

at::Tensor NodeSum::take_root() {
  skip_to(slots_);
  return std::exchange(tree_.nodes(), {}).at(0).value;
}

}  // namespace samestep
