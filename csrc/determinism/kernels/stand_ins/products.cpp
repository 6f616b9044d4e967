// Stand-ins for scatter_reduce()'s products and for index_reduce(). torch can add to a place in a
// fixed sequence, but not multiply. So the factors are sorted by their places first.
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/segment_reduce.h>
#include <ATen/ops/where.h>

#include "determinism/kernels/stand_ins/taps.h"

namespace samestep::stand_ins {
namespace {

/// Multiplies row `places[i]` of `matrix` by row i of `factors`, for each i, in a copy.
Tensor multiply_rows(const Tensor& matrix, const Tensor& places, const Tensor& factors,
                     bool include_self) {
  const auto [sorted, order] = places.sort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor starts = starts_of(sorted, matrix.size(0) + 1);
  const Tensor products =
      at::segment_reduce(widened(factors).index_select(0, order), "prod", {}, {}, starts,
                         /*axis=*/0, /*unsafe=*/true, /*initial=*/1);
  return (include_self ? products.mul_(matrix)
                       : at::where(starts.diff().gt(0).unsqueeze(1), products, matrix))
      .to(matrix.scalar_type());
}

/// The index as it is. Looking it up has torch check its range, without a wait for the device.
Tensor in_bounds(const Tensor& index, int64_t size) {
  return at::arange(size, index.options()).index_select(0, index.flatten()).view(index.sizes());
}

/// A tensor without dimensions is treated as one of a single element.
Tensor at_least_1d(const Tensor& tensor) {
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

}  // namespace

Tensor scatter_product(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                       bool include_self) {
  const Tensor target = at_least_1d(self).contiguous();
  Tensor places = at_least_1d(index).to(at::kLong);
  Tensor factors = at_least_1d(source);
  dim = at::maybe_wrap_dim(dim, target.dim());
  TORCH_CHECK(source.scalar_type() == self.scalar_type(), "scatter: src must have the dtype ",
              self.scalar_type(), "; got ", source.scalar_type(), ".");
  if (index.numel() == 0) {
    return self.clone();
  }
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt,
              "scatter: the index must be int64 or int32; got ", index.scalar_type(), ".");
  bool fits = places.dim() == target.dim() && places.dim() == factors.dim();
  // An index that is only expanded across whole slices needs sorting once, not once for each.
  bool slices = true;
  for (int64_t d = 0; fits && d < places.dim(); ++d) {
    fits = places.size(d) <= factors.size(d) && (d == dim || places.size(d) <= target.size(d));
    slices = slices && (d == dim || (places.stride(d) == 0 && places.size(d) == target.size(d)));
    factors = factors.slice(d, 0, places.size(d));
  }
  TORCH_CHECK(fits, "scatter: the index must fit into src ", source.sizes(),
              " and, apart from dim ", dim, ", into self ", self.sizes(), "; got ", index.sizes(),
              ".");
  if (slices) {
    const Tensor line = places.as_strided({places.size(dim)}, {places.stride(dim)});
    return index_reduce(target, dim, line, factors, "prod", include_self).view(self.sizes());
  }
  places = in_bounds(places, target.size(dim)).mul_(target.stride(dim));
  for (int64_t d = 0; d < places.dim(); ++d) {
    if (d != dim) {
      places.movedim(d, -1).add_(at::arange(places.size(d), places.options()), target.stride(d));
    }
  }
  return multiply_rows(target.view({-1, 1}), places.flatten(), factors.reshape({-1, 1}),
                       include_self)
      .view(self.sizes());
}

Tensor index_reduce(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                    std::string_view reduce, bool include_self) {
  TORCH_CHECK(reduce == "prod" || reduce == "mean" || reduce == "amax" || reduce == "amin",
              "index_reduce: reduce must be prod, mean, amax or amin; got ", reduce, ".");
  const Tensor target = at_least_1d(self).movedim(dim, 0);
  const Tensor rows = at_least_1d(source).movedim(dim, 0);
  TORCH_CHECK(index.dim() <= 1 && index.numel() == rows.size(0) &&
                  rows.sizes().slice(1) == target.sizes().slice(1) &&
                  source.scalar_type() == self.scalar_type(),
              "index_reduce: the source must be like self, which is ", self.scalar_type(), " of ",
              self.sizes(), ", with a slice for each index of ", index.sizes(), "; got ",
              source.scalar_type(), " of ", source.sizes(), ".");
  const Tensor places = in_bounds(index.flatten(), target.size(0)).to(at::kLong);
  if (rows.numel() == 0) {
    return self.clone();
  }
  const Tensor matrix = target.reshape({target.size(0), -1});
  const Tensor terms = rows.reshape({rows.size(0), -1});
  // scatter_reduce is deterministic for all but products.
  const Tensor result = reduce == "prod"
                            ? multiply_rows(matrix, places, terms, include_self)
                            : matrix.scatter_reduce(0, places.unsqueeze(1).expand_as(terms), terms,
                                                    reduce, include_self);
  return result.view(target.sizes()).movedim(0, dim).contiguous().view(self.sizes());
}

}  // namespace samestep::stand_ins
