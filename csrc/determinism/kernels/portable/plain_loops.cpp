// The ops whose kernels in torch are already a plain loop that adds its terms in the sequence of
// their indices: pooling, scans, embeddings and scatters. No compiler may reorder such a loop, and
// each of its sums is one thread's. Where the loop would also multiply, and so might fuse on some
// CPUs, the products are taken first.
#include <ATen/ops/arange.h>
#include <ATen/ops/bincount.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/searchsorted.h>

#include "base/lists.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using Values = std::vector<IValue>;

/// index_add(self, dim, index, source, alpha)
void scale_source(Values& a) {
  if (!a[4].toScalar().equal(1) && a[3].toTensor().is_floating_point()) {
    a[3] = a[3].toTensor() * a[4].toScalar();
    a[4] = 1;
  }
}

/// _index_put_impl_(self, indices, values, accumulate) goes through the values as they lie in
/// memory.
void order_values(Values& a) {
  a[2] = a[2].toTensor().contiguous();
}

/// How often each of the indices occurs among them.
Tensor frequencies(const Tensor& indices) {
  return at::bincount(indices.flatten()).take(indices.to(at::kLong));
}

/// embedding_dense_backward(grad, indices, count, padding, scale_by_frequency)
void scale_by_frequency(Values& a) {
  if (a[4].toBool()) {
    a[0] = a[0].toTensor() / frequencies(a[1].toTensor()).unsqueeze(-1);
    a[4] = false;
  }
}

/// _embedding_bag(weight, indices, offsets, _, _, _, per_sample_weights, _, padding) gets a table
/// of the weighted rows, with one for each index.
void weigh_rows(Values& a) {
  const auto weights = argument<MaybeTensor>(a, 6);
  const Tensor indices = a[1].toTensor();
  if (weights && weights->sizes() == indices.sizes() &&
      weights->dtype() == a[0].toTensor().dtype() && indices.dim() == 1 && indices.numel() > 0 &&
      a[4].toInt() == 0) {
    const Tensor padded = indices.eq(a[8].toInt());
    a[0] = a[0].toTensor().index_select(0, indices).mul_(weights->unsqueeze(1));
    // All padding is sent to the row of one of its kind.
    const int64_t row =
        padded.any().item<bool>() ? padded.to(at::kByte).argmax().item<int64_t>() : -1;
    a[1] = at::arange(indices.numel(), indices.options()).masked_fill_(padded, row);
    a[6] = IValue();
    a[8] = row;
  }
}

Tensor bags_backward(const Tensor& grad, const Tensor& indices, const Tensor& bags,
                     const Tensor& bag_sizes, const Tensor& /*maxima*/, int64_t count,
                     bool by_frequency, int64_t mode, const MaybeTensor& weights, int64_t padding) {
  Tensor rows = widened(grad).index_select(0, bags);
  if (weights) {
    rows.mul_(weights->unsqueeze(1));
  }
  if (mode == 1) {
    rows.div_(bag_sizes.index_select(0, bags).clamp_min(1).unsqueeze(1));
  }
  return rounded_as(at::embedding_dense_backward(rows, indices, count, padding, by_frequency),
                    grad);
}

Tensor bag_weights_backward(const Tensor& grad, const Tensor& table, const Tensor& indices,
                            const Tensor& offsets, const Tensor& known_bags, int64_t mode,
                            int64_t padding) {
  expect(mode == 0);
  // The forward pass tells each index's bag only if it needed to know.
  const Tensor bags =
      known_bags.numel() > 0
          ? known_bags
          : at::searchsorted(offsets.contiguous(), at::arange(indices.numel(), offsets.options()),
                             /*out_int32=*/false, /*right=*/true) -
                1;
  const Tensor sums = sums_of(Term::Product, table.index_select(0, indices), Dimensions().set(1),
                              {}, grad.index_select(0, bags));
  return rounded_as(sums.view(-1).masked_fill_(indices.eq(padding), 0), grad);
}

/// Which of two zeros a reduction returns depends on the vectors, so both become +0.
void drop_signs_of_zeros(Values& results) {
  for (const IValue& result : results) {
    if (result.toTensor().is_floating_point()) {
      result.toTensor().add_(0);
    }
  }
}

}  // namespace

void add_plain_loops(Table& table) {
  for (const std::string& name : words_of(
           "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool3d "
           "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
           "_adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward "
           "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
           "adaptive_max_pool2d_backward adaptive_max_pool3d_backward "
           "fractional_max_pool2d_backward fractional_max_pool3d_backward "
           "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward "
           "_upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward "
           "_upsample_nearest_exact3d_backward reflection_pad1d_backward reflection_pad2d_backward "
           "reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward "
           "replication_pad3d_backward col2im unfold_backward trace scatter_add scatter_reduce "
           "scatter index_reduce put segment_reduce index_add _index_put_impl "
           "embedding_dense_backward _embedding_bag _embedding_bag_forward_only")) {
    table[name].is_plain_loop = true;
  }
  // These keep their running result in a wider dtype already.
  for (const char* name : {"cumsum", "cumprod", "bincount"}) {
    table[name].is_exact = [](Arguments /*arguments*/) { return true; };
  }
  // Without a reduction, these only move data.
  table["scatter"].is_exact = [](Arguments a) { return a.size() < 5 || !a[4].isString(); };
  table["put"].is_exact = [](Arguments a) { return !a[3].toBool(); };
  table["_index_put_impl"].is_exact = [](Arguments a) { return !a[3].toBool(); };
  table["_index_put_impl"].before = order_values;
  table["index_add"].before = scale_source;
  table["embedding_dense_backward"].before = scale_by_frequency;
  table["_embedding_bag"].before = table["_embedding_bag_forward_only"].before = weigh_rows;
  table["_embedding_bag_dense_backward"] = computed_by(bags_backward);
  // The gradient of a maximum goes to one row, by index_add.
  table["_embedding_bag_dense_backward"].is_exact = [](Arguments a) { return a[7].toInt() == 2; };
  table["_embedding_bag_per_sample_weights_backward"] = computed_by(bag_weights_backward);

  for (const char* name : {"amax", "amin", "aminmax", "_aminmax", "max", "min"}) {
    table[name] = {.is_plain_loop = true, .after = drop_signs_of_zeros};
  }
  // Along a dimension, they return the first of equal elements, and its index.
  table["max"].is_exact = table["min"].is_exact = [](Arguments a) { return a.size() > 2; };
}

}  // namespace samestep::portable
