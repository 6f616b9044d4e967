// The backward pass of any op that takes weighted sums along each axis in turn, as average pooling
// and resizing do. torch's CUDA kernels go through the outputs, and add to the inputs atomically.
// Here each input collects its terms, in a fixed sequence.
#pragma once

#include "determinism/kernels/stand_ins/kernels.h"

namespace samestep::stand_ins {

/// One term of the forward pass along an axis: `weight` times element `input` goes into `output`.
struct Tap {
  int64_t output = 0;
  int64_t input = 0;
  double weight = 0;
};

/// The forward pass along one axis.
struct Axis {
  int64_t inputs = 0;
  std::vector<Tap> taps = {};
};

/// An axis's taps, sorted by their inputs. Those of input i are from `starts[i]` to `starts[i +
/// 1]`.
struct TapLists {
  std::vector<int64_t> starts;
  /// The output of each tap.
  std::vector<int64_t> picks;
  std::vector<double> weights;
};
TapLists lists_by_input(const Axis& axis);

/// The axes of interpolate() for tensors of the dtype and the device of `like`. There are none if
/// it only copies.
std::vector<Axis> resized_axes(Filter filter, const Tensor& like, IntArrayRef inputs,
                               IntArrayRef outputs, bool align_corners,
                               c10::ArrayRef<Scale> scales);

/// The gradient of the input, where `grad` is that of the output and `axes` are its last ones.
Tensor collect(const Tensor& grad, std::vector<Axis> axes);

/// A contiguous copy of the matrix's transpose.
inline Tensor transposed(const Tensor& matrix) {
  return matrix.t().contiguous();
}

/// For each number below `count`, how many of the `sorted` numbers are less. It does not make the
/// host wait for the device, as bincount() would.
Tensor starts_of(const Tensor& sorted, int64_t count);

/// Row i of the result is the sum of `weights[k] * rows[picks[k]]`, for k from `starts[i]` to the
/// next start. Unlike a dense matrix product, it takes time in proportion to the terms, keeps an
/// infinity from spreading, and is never rounded to TF32.
Tensor weighted_rows(const Tensor& rows, const Tensor& picks, const Tensor& starts,
                     const Tensor& weights);

}  // namespace samestep::stand_ins
