// Matrix products, and products with a vector.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using at::Scalar;

/// beta * addend + alpha * sums, as a matrix product computes it. With a beta of 0, the addend is
/// not looked at, so that it may hold NaN.
Tensor scaled_and_added(const Tensor& sums, const Tensor& addend, const Scalar& beta,
                        const Scalar& alpha) {
  expect(at::is_expandable_to(addend.sizes(), sums.sizes()));
  return rounded_as(
      beta.toFloat() == 0
          ? sums.mul_(alpha)
          : apply_formula("mix", {sums, addend, alpha.toDouble(), beta.toDouble()}, sums),
      addend);
}

/// The product of matrices that have kBatch dimensions in front. `addend` may be undefined.
template <int kBatch>
Tensor add_product(const Tensor& addend, const Tensor& left, const Tensor& right,
                   const Scalar& beta, const Scalar& alpha) {
  expect(left.dim() == kBatch + 2 && right.dim() == kBatch + 2 && left.size(-1) == right.size(-2) &&
         (kBatch == 0 || left.size(0) == right.size(0)) && left.dtype() == right.dtype() &&
         (!addend.defined() || addend.dtype() == left.dtype()));
  at::DimVector shape(left.sizes());
  shape.back() = right.size(-1);
  if (left.numel() == 0 || right.numel() == 0) {
    const Tensor zeros = at::zeros(shape, at::kFloat);
    return rounded_as(addend.defined() ? scaled_and_added(zeros, addend, beta, 1) : zeros, left);
  }
  const Tensor a = widened(left);
  const Tensor b = widened(right);
  const Tensor c = addend.defined() ? widened(addend).expand(shape) : addend;
  const Tensor out = empty_floats(shape);
  const bool adds = addend.defined() && beta.toFloat() != 0;
  math().multiply({.left = matrices_of(a, kBatch),
                   .right = matrices_of(b, kBatch),
                   .out = matrices_of(out, kBatch),
                   .addend = adds ? matrices_of(c, kBatch) : arithmetic::Matrices(),
                   .alpha = alpha.toFloat(),
                   .beta = beta.toFloat()});
  return rounded_as(out, left);
}

template <int kBatch>
Tensor plain_product(const Tensor& left, const Tensor& right) {
  return add_product<kBatch>({}, left, right, 0, 1);
}

/// The sum of a batch's products is one product, whose terms go through the batch.
Tensor add_products_of_batch(const Tensor& addend, const Tensor& left, const Tensor& right,
                             const Scalar& beta, const Scalar& alpha) {
  expect(left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0) &&
         left.size(2) == right.size(1));
  return add_product<0>(addend, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta, alpha);
}

/// A product with a vector is a sum in the sense of sums.h. Its chains are shorter than those of a
/// matrix product, as they are in torch.
Tensor times_vector(const Tensor& matrix, const Tensor& vector) {
  expect(matrix.dim() == 2 && vector.dim() == 1 && matrix.size(1) == vector.size(0) &&
         matrix.dtype() == vector.dtype());
  if (matrix.numel() == 0) {
    return at::zeros({matrix.size(0)}, at::kFloat);
  }
  const Tensor y = dense_floats(vector);
  if (!matrix.is_contiguous() && matrix.t().is_contiguous()) {
    // Each row of the transpose is scaled by one element of the vector.
    const Tensor x = widened(matrix.t());
    return all_sums({.term = Term::Scaled,
                     .pieces = x.size(0),
                     .columns = x.size(1),
                     .x = floats_of(x),
                     .scales = floats_of(y)})
        .view(-1);
  }
  const Tensor x = dense_floats(matrix);
  return all_sums({.term = Term::Product,
                   .columns = x.size(0),
                   .run = x.size(1),
                   .x = floats_of(x),
                   .y = floats_of(y),
                   .shares_y = true})
      .view(-1);
}

Tensor add_times_vector(const Tensor& addend, const Tensor& matrix, const Tensor& vector,
                        const Scalar& beta, const Scalar& alpha) {
  expect(addend.dtype() == matrix.dtype());
  return scaled_and_added(times_vector(matrix, vector), addend, beta, alpha);
}

Tensor dot(const Tensor& x, const Tensor& y) {
  expect(x.dim() == 1);
  return rounded_as(times_vector(x.unsqueeze(0), y).resize_({}), x);
}

Tensor add_outer_product(const Tensor& addend, const Tensor& x, const Tensor& y, const Scalar& beta,
                         const Scalar& alpha) {
  expect(x.dim() == 1 && y.dim() == 1 && !beta.isBoolean() && !alpha.isBoolean());
  const at::ScalarType dtype =
      c10::promoteTypes(addend.scalar_type(), c10::promoteTypes(x.scalar_type(), y.scalar_type()));
  const Tensor outer = widened(x).unsqueeze(1) * widened(y);
  // As in an elementwise op, the result lies in memory as the addend does.
  const Tensor sums = at::empty_like(addend.expand_as(outer), at::kFloat).copy_(outer);
  return scaled_and_added(sums, addend.to(dtype), beta, alpha);
}

}  // namespace

void add_products(Table& table) {
  table["mm"] = computed_by(plain_product<0>);
  table["bmm"] = computed_by(plain_product<1>);
  table["addmm"] = computed_by(add_product<0>);
  table["baddbmm"] = computed_by(add_product<1>);
  table["addbmm"] = computed_by(add_products_of_batch);
  table["addmv"] = computed_by(add_times_vector);
  table["dot"] = table["vdot"] = computed_by(dot);
  table["addr"] = computed_by(add_outer_product);
}

}  // namespace samestep::portable
