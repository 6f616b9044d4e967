// The stand-in for the backward passes of interpolate(). Positions are computed in the precision of
// the forward pass, with torch's own functions, since in a long axis their rounding shows.
#include <ATen/native/UpSample.h>

#include "determinism/kernels/stand_ins/taps.h"

namespace samestep::stand_ins {
namespace {

/// The two or four inputs around the position of `output`. Those outside repeat the edge.
template <typename Real>
void add_neighbours(Axis& axis, int64_t output, Real scale, bool align_corners, bool cubic) {
  const Real position =
      at::native::area_pixel_compute_source_index(scale, output, align_corners, cubic);
  int64_t left = 0;
  Real past = 0;
  at::native::guard_index_and_lambda(position, axis.inputs, left, past);
  std::array<Real, 4> weights{1 - past, past};
  if (cubic) {
    at::native::get_cubic_upsample_coefficients(weights.data(), past);
  }
  for (int64_t k = 0; k < (cubic ? 4 : 2); ++k) {
    axis.taps.push_back(
        {.output = output,
         .input = std::clamp<int64_t>(left + k - (cubic ? 1 : 0), 0, axis.inputs - 1),
         .weight = weights[static_cast<size_t>(k)]});
  }
}

/// The weight that antialiasing gives to an input at this distance: a triangle, or Keys' cubic.
double smoothing(double distance, bool cubic) {
  if (distance >= (cubic ? 2 : 1)) {
    return 0;
  }
  if (!cubic) {
    return 1 - distance;
  }
  return distance < 1 ? at::native::cubic_convolution1(distance, -0.5)
                      : at::native::cubic_convolution2(distance, -0.5);
}

/// The inputs under a filter that widens as the axis shrinks. Their weights add up to 1.
template <typename Real>
void add_window(Axis& axis, int64_t output, Real scale, bool cubic) {
  const double width = std::max<double>(scale, 1);
  const double reach = width * (cubic ? 2 : 1);
  const auto rounded = static_cast<Real>(scale * (static_cast<double>(output) + 0.5));
  const double centre = rounded;
  const int64_t begin = std::max<int64_t>(std::llround(centre - reach), 0);
  const int64_t end = std::min<int64_t>(std::llround(centre + reach), axis.inputs);
  const size_t first = axis.taps.size();
  double total = 0;
  for (int64_t i = begin; i < end; ++i) {
    const double weight = smoothing(std::abs(static_cast<double>(i) + 0.5 - centre) / width, cubic);
    axis.taps.push_back({.output = output, .input = i, .weight = weight});
    total += weight;
  }
  for (size_t i = first; total != 0 && i < axis.taps.size(); ++i) {
    axis.taps[i].weight /= total;
  }
}

template <typename Real>
Axis resized_axis(Filter filter, int64_t inputs, int64_t outputs, bool align_corners, Scale given) {
  Axis axis{.inputs = inputs};
  const Real scale =
      at::native::area_pixel_compute_scale<Real>(inputs, outputs, align_corners, given);
  for (int64_t output = 0; output < outputs; ++output) {
    if (filter == Filter::Linear || filter == Filter::Cubic) {
      add_neighbours(axis, output, scale, align_corners, filter == Filter::Cubic);
    } else {
      add_window(axis, output, scale, filter == Filter::SmoothCubic);
    }
  }
  return axis;
}

}  // namespace

std::vector<Axis> resized_axes(Filter filter, const Tensor& like, IntArrayRef inputs,
                               IntArrayRef outputs, bool align_corners,
                               c10::ArrayRef<Scale> scales) {
  // A factor such as 1.01 may leave a size as it is. torch then ignores the factor if that is so
  // for all axes, and its kernels for the CPU, but for the plain cubic one, do so for each axis.
  const auto make = like.scalar_type() == at::kDouble ? resized_axis<double> : resized_axis<float>;
  std::vector<Axis> axes;
  for (size_t i = 0; inputs != outputs && i < scales.size(); ++i) {
    const bool kept = inputs[i] == outputs[i] && filter != Filter::Cubic && like.is_cpu();
    axes.push_back(make(filter, inputs[i], outputs[i], align_corners, kept ? Scale() : scales[i]));
  }
  return axes;
}

Tensor resize_backward(Filter filter, const Tensor& grad, IntArrayRef input_size,
                       bool align_corners, c10::ArrayRef<Scale> scales) {
  std::vector<Axis> axes =
      resized_axes(filter, grad, input_size.slice(2), grad.sizes().slice(2), align_corners, scales);
  return axes.empty() ? grad.clone() : collect(grad, std::move(axes));
}

}  // namespace samestep::stand_ins
