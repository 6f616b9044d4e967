// Stand-ins for the backward passes of pooling, and for unpooling.
#include <ATen/ops/zeros.h>

#include "determinism/kernels/stand_ins/taps.h"

namespace samestep::stand_ins {
namespace {

/// Zeros with the leading dimensions of `like`, and then `size`.
Tensor zero_planes(const Tensor& like, IntArrayRef size) {
  std::vector<int64_t> shape = like.sizes().vec();
  std::ranges::copy(size, shape.end() - std::ssize(size));
  return at::zeros(shape, like.options());
}

}  // namespace

template <int kDimensions>
Tensor adaptive_avg_pool_backward(const Tensor& grad, const Tensor& input) {
  std::vector<Axis> axes;
  for (int64_t dim = -kDimensions; dim < 0; ++dim) {
    Axis& axis = axes.emplace_back(Axis{.inputs = input.size(dim)});
    const int64_t outputs = grad.size(dim);
    for (int64_t output = 0; output < outputs; ++output) {
      const int64_t begin = output * axis.inputs / outputs;
      const int64_t end = (((output + 1) * axis.inputs) + outputs - 1) / outputs;
      for (int64_t i = begin; i < end; ++i) {
        axis.taps.push_back(
            {.output = output, .input = i, .weight = 1 / static_cast<double>(end - begin)});
      }
    }
  }
  return collect(grad, std::move(axes));
}

template Tensor adaptive_avg_pool_backward<2>(const Tensor&, const Tensor&);
template Tensor adaptive_avg_pool_backward<3>(const Tensor&, const Tensor&);

Tensor avg_pool3d_backward(const Tensor& grad, const Tensor& input, IntArrayRef kernel,
                           IntArrayRef stride, IntArrayRef padding, bool /*ceil_mode*/,
                           bool count_padding, std::optional<int64_t> divisor) {
  std::vector<Axis> axes;
  for (int64_t dim = -3; dim < 0; ++dim) {
    // One number stands for all three dimensions.
    const auto along = [&](IntArrayRef all) { return all.size() == 1 ? all[0] : all.end()[dim]; };
    Axis& axis = axes.emplace_back(Axis{.inputs = input.size(dim)});
    for (int64_t output = 0; output < grad.size(dim); ++output) {
      const int64_t from = (output * along(stride.empty() ? kernel : stride)) - along(padding);
      const int64_t to = std::min(from + along(kernel), axis.inputs + along(padding));
      const int64_t begin = std::max<int64_t>(from, 0);
      const int64_t end = std::min(to, axis.inputs);
      int64_t share = count_padding ? to - from : end - begin;
      if (divisor) {
        share = dim == -1 ? *divisor : 1;
      }
      for (int64_t i = begin; i < end; ++i) {
        axis.taps.push_back(
            {.output = output, .input = i, .weight = 1 / static_cast<double>(share)});
      }
    }
  }
  return collect(grad, std::move(axes));
}

Tensor max_pool_backward(int64_t dimensions, const Tensor& grad, const Tensor& input,
                         const Tensor& indices) {
  const Tensor terms = widened(grad);
  const Tensor sums =
      zero_planes(terms, input.sizes().slice(static_cast<size_t>(input.dim() - dimensions)));
  sums.flatten(-dimensions)
      .scatter_add_(-1, indices.flatten(-dimensions), terms.flatten(-dimensions));
  return sums.to(grad.scalar_type()).contiguous(input.suggest_memory_format());
}

Tensor max_unpool(const Tensor& values, const Tensor& indices, IntArrayRef size) {
  const int64_t dimensions = std::ssize(size);
  TORCH_CHECK(values.dim() - dimensions == 1 || values.dim() - dimensions == 2,
              "max_unpool: the input must have 1 or 2 dimensions more than the output size ", size,
              "; got ", values.sizes(), ".");
  TORCH_CHECK(indices.sizes() == values.sizes() && indices.scalar_type() == at::kLong,
              "max_unpool: the indices must be int64 of the input's shape ", values.sizes(),
              "; got ", indices.scalar_type(), " of ", indices.sizes(), ".");
  const Tensor planes = zero_planes(values, size);
  planes.flatten(-dimensions)
      .scatter_(-1, indices.flatten(-dimensions), values.flatten(-dimensions));
  return planes.contiguous(values.suggest_memory_format());
}

}  // namespace samestep::stand_ins
