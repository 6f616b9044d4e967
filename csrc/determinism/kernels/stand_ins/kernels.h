// The stand-ins themselves. Each takes the arguments of the ATen op that it replaces, and computes
// the same result from ops that are deterministic on CUDA. An argument that only the forward pass
// has checked is trusted here, as it is in torch's own backward kernels.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>

namespace samestep::stand_ins {

using at::IntArrayRef;
using at::Tensor;
using Scale = std::optional<double>;
using Gradients = std::tuple<Tensor, Tensor>;

/// The tensor in the dtype in which it is summed, so that half precision is rounded only once.
inline Tensor widened(const Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

// pooling.cpp

template <int kDimensions>
Tensor adaptive_avg_pool_backward(const Tensor& grad, const Tensor& input);
Tensor avg_pool3d_backward(const Tensor& grad, const Tensor& input, IntArrayRef kernel,
                           IntArrayRef stride, IntArrayRef padding, bool ceil_mode,
                           bool count_padding, std::optional<int64_t> divisor);
/// Serves every kind of max pooling, since `indices` tell all that matters of the forward pass.
Tensor max_pool_backward(int64_t dimensions, const Tensor& grad, const Tensor& input,
                         const Tensor& indices);
/// `size` has an entry for each pooled dimension.
Tensor max_unpool(const Tensor& values, const Tensor& indices, IntArrayRef size);

// resizing.cpp

enum class Filter : uint8_t { Linear, Cubic, SmoothLinear, SmoothCubic };
Tensor resize_backward(Filter filter, const Tensor& grad, IntArrayRef input_size,
                       bool align_corners, c10::ArrayRef<Scale> scales);

// padding.cpp

template <bool kReflects>
Tensor pad_backward(const Tensor& grad, const Tensor& input, IntArrayRef padding);

// grid_sample.cpp

Gradients grid_sample_backward(const Tensor& grad, const Tensor& input, const Tensor& grid,
                               int64_t interpolation, int64_t padding, bool align_corners,
                               std::array<bool, 2> wanted);

// counting.cpp

/// Returns the loss, which `reduction` must reduce, and the total weight.
std::tuple<Tensor, Tensor> nll_loss2d(const Tensor& input, const Tensor& target,
                                      const std::optional<Tensor>& weight, int64_t reduction,
                                      int64_t ignored);
Tensor bincount(const Tensor& input, const std::optional<Tensor>& weights, int64_t least_length);
Tensor histc(const Tensor& input, int64_t bins, const at::Scalar& min, const at::Scalar& max);

// products.cpp

Tensor scatter_product(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                       bool include_self);
Tensor index_reduce(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                    std::string_view reduce, bool include_self);

}  // namespace samestep::stand_ins
