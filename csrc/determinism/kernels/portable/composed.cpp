// Rarer ops, which are computed from the common ones.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/real.h>
#include <ATen/ops/triu_indices.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/portable/tensors.h"
#include "determinism/kernels/stand_ins/kernels.h"

namespace samestep::portable {
namespace {

Tensor cross_product(const Tensor& x, const Tensor& y, int64_t dim) {
  expect(x.dim() == y.dim() && x.size(dim) == 3 && y.size(dim) == 3 && x.dtype() == y.dtype());
  const auto term = [&](int64_t a, int64_t b) {
    return widened(x).roll(a, dim) * widened(y).roll(b, dim);
  };
  return rounded_as(term(2, 1) - term(1, 2), x).contiguous();
}

/// Calls `work(some, others, begin, end)` for stretches of the points of `x`, which broadcast with
/// all those of `y`, and joins the results. All pairs at once would take too much memory.
template <typename Work>
Tensor over_pairs(const Tensor& x, const Tensor& y, const Work& work) {
  expect(x.dim() >= 2 && y.dim() >= 2 && x.size(-1) == y.size(-1) && y.numel() > 0 &&
         x.scalar_type() == at::kFloat && y.scalar_type() == at::kFloat);
  const int64_t stretch = std::max<int64_t>((1 << 17) / y.numel(), 1);
  const Tensor others = dense_floats(y).unsqueeze(-3);
  std::vector<Tensor> parts;
  for (int64_t begin = 0; begin < x.size(-2); begin += stretch) {
    const int64_t end = begin + stretch;
    parts.push_back(work(dense_floats(x.slice(-2, begin, end)).unsqueeze(-2), others, begin, end));
  }
  return at::cat(parts, -2).contiguous();
}

Tensor distances(const Tensor& x, const Tensor& y, double p) {
  expect(p >= 0);
  return over_pairs(x, y,
                    [&](const Tensor& a, const Tensor& b, int64_t /*begin*/, int64_t /*end*/) {
                      const Tensor gaps = apply_formula("gap", {a, b});
                      return p == 1 ? gaps.sum(-1) : at::linalg_vector_norm(gaps, p, -1);
                    });
}

Tensor distances_backward(const Tensor& grad, const Tensor& x, const Tensor& y, double p,
                          const Tensor& result) {
  return over_pairs(x, y, [&](const Tensor& a, const Tensor& b, int64_t begin, int64_t end) {
    const Tensor distance = result.slice(-2, begin, end).unsqueeze(-1);
    Tensor weights = grad.slice(-2, begin, end).unsqueeze(-1);
    if (p == 2) {
      weights = (weights / distance).masked_fill_(distance.eq(0), 0);
      return apply_formula("squared_error_backward", {weights, a, b, 1}).sum(-2);
    }
    if (p == 0 || std::isinf(p)) {
      weights = weights * apply_formula("gap", {a, b}).eq(distance).mul_(p > 0);
    } else if (p != 1) {
      weights = weights * apply_formula("gap", {a, b}).div_(distance).pow_(p - 1);
    }
    return apply_formula("gap_backward", {weights, a, b}).sum(-2);
  });
}

/// The places above the diagonal in a flat square matrix with a row for each row of `x`.
Tensor pairs_among(const Tensor& x) {
  expect(x.dim() == 2);
  const Tensor pairs = at::triu_indices(x.size(0), x.size(0), 1, at::kLong);
  return pairs[1].add(pairs[0], x.size(0));
}

Tensor own_distances(const Tensor& x, double p) {
  return distances(x, x, p).take(pairs_among(x));
}

Tensor own_distances_backward(const Tensor& grad, const Tensor& x, double p, const Tensor& result) {
  const auto as_square = [&](const Tensor& upper) {
    const Tensor half = at::zeros({x.size(0), x.size(0)}, at::kFloat);
    half.view(-1).index_copy_(0, pairs_among(x), upper);
    return half + half.t();
  };
  return distances_backward(as_square(grad), x, x, p, as_square(result));
}

/// Rotary position embeddings are often written with these two.
Tensor from_polar(const Tensor& size, const Tensor& angle) {
  expect(size.scalar_type() == at::kFloat && angle.scalar_type() == at::kFloat);
  // This has the shape and the strides that the result must have.
  Tensor result = at::complex(size, angle);
  at::real(result).mul_(angle.cos());
  at::imag(result).copy_(size * angle.sin());
  return result;
}

Tensor complex_product(const Tensor& x, const Tensor& y) {
  expect(x.scalar_type() == at::kComplexFloat && y.scalar_type() == at::kComplexFloat);
  return at::complex((at::real(x) * at::real(y)) - (at::imag(x) * at::imag(y)),
                     (at::real(x) * at::imag(y)) + (at::imag(x) * at::real(y)));
}

}  // namespace

void add_composed(Table& table) {
  table["histc"] = computed_by(stand_ins::histc);
  table["linalg_cross"] = computed_by(cross_product);
  table["_cdist_forward"] = computed_by(distances);
  table["_cdist_backward"] = computed_by(distances_backward);
  table["_pdist_forward"] = computed_by(own_distances);
  table["_pdist_backward"] = computed_by(own_distances_backward);
  table["polar"] = computed_by(from_polar);
  table["mul"].compute = computed_by(complex_product).compute;
  table["mul"].checks_dtypes = table["mul"].takes_complex = table["polar"].takes_complex = true;
  table["polar"].checks_dtypes = true;
}

}  // namespace samestep::portable
