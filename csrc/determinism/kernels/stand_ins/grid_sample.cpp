// The stand-in for the backward pass of grid_sample(), in two and three dimensions.
//
// Each point of the grid is a weighted sum of a few pixels, its taps. The input's gradient sorts
// the taps by pixel, and sums each pixel's. The grid's gradient samples the input once more, with
// the weights' slopes in place of the weights.
#include <ATen/native/GridSamplerUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "determinism/kernels/stand_ins/taps.h"

namespace samestep::stand_ins {
namespace {

using Interpolation = at::native::detail::GridSamplerInterpolation;
using Padding = at::native::detail::GridSamplerPadding;

/// How one axis of the input is sampled.
struct Sampling {
  int64_t size = 0;
  Interpolation interpolation = Interpolation::Bilinear;
  Padding padding = Padding::Zeros;
  bool align_corners = false;
};

/// Positions in pixels, and their slopes with respect to the grid.
struct Positions {
  Tensor at;
  Tensor slope;
};

/// Brings positions that lie outside of the axis back into it, unless the padding is zeros.
Positions padded(Positions p, const Sampling& how) {
  if (how.padding == Padding::Zeros) {
    return p;
  }
  const auto last = static_cast<double>(how.size - 1);
  if (how.padding == Padding::Reflection && how.size > 1) {
    const double low = how.align_corners ? 0 : -0.5;
    const double span = last - (2 * low);
    const Tensor offset = p.at.sub(low);
    const Tensor distance = offset.abs();
    const Tensor rest = distance.fmod(span);
    const Tensor back = distance.div(span).floor_().fmod_(2).ne(0);
    p.at = at::where(back, rest.neg().add_(span), rest).add_(low);
    p.slope = at::where(back.logical_xor(offset.lt(0)), p.slope.neg(), p.slope);
  }
  return {.at = p.at.clamp(0, last), .slope = p.slope.mul(p.at.gt(0).logical_and_(p.at.lt(last)))};
}

/// The taps of all points along one axis. Each member has a row for each tap.
struct AxisTaps {
  Tensor pixel;
  Tensor weight;
  Tensor slope;
};

/// The cubic filter of torch, for the four pixels around positions that are `past` the second.
std::pair<Tensor, Tensor> cubic_weights_and_slopes(const Tensor& past) {
  constexpr double kA = -0.75;
  const Tensor near = at::stack({past, past.neg().add_(1)});
  const Tensor far = near.add(1);
  const Tensor near_weight = near.mul(kA + 2).sub_(kA + 3).mul_(near).mul_(near).add_(1);
  const Tensor near_slope = near.mul(3 * (kA + 2)).sub_(2 * (kA + 3)).mul_(near);
  const Tensor far_weight = far.sub(5).mul_(far).add_(8).mul_(far).sub_(4).mul_(kA);
  const Tensor far_slope = far.mul(3).sub_(10).mul_(far).add_(8).mul_(kA);
  return {at::stack({far_weight[0], near_weight[0], near_weight[1], far_weight[1]}),
          at::stack({far_slope[0], near_slope[0], near_slope[1].neg(), far_slope[1].neg()})};
}

AxisTaps taps_along(const Tensor& coordinates, const Sampling& how) {
  const double half = static_cast<double>(how.size - (how.align_corners ? 1 : 0)) / 2;
  Positions p{.at = coordinates.add(1).mul_(half).sub_(how.align_corners ? 0 : 0.5),
              .slope = coordinates.new_full({1}, half)};
  // The cubic filter pads each of its pixels, where the others pad the position.
  if (how.interpolation != Interpolation::Bicubic) {
    p = padded(p, how);
  }
  if (how.interpolation == Interpolation::Nearest) {
    const Tensor pixel = p.at.round().unsqueeze(0);
    return {.pixel = pixel, .weight = at::ones_like(pixel), .slope = at::zeros_like(pixel)};
  }
  const Tensor left = p.at.floor();
  const Tensor past = p.at.sub(left);
  if (how.interpolation == Interpolation::Bilinear) {
    return {.pixel = at::stack({left, left.add(1)}),
            .weight = at::stack({past.neg().add_(1), past}),
            .slope = at::stack({p.slope.neg(), p.slope})};
  }
  const auto [weight, slope] = cubic_weights_and_slopes(past);
  const Tensor pixel = left.add(at::arange(-1, 3, left.options()).unsqueeze(1));
  return {.pixel = padded({.at = pixel, .slope = p.slope}, how).at,
          .weight = weight,
          .slope = slope.mul(half)};
}

/// The tensor with a row for each pixel and a column for each channel, and then a row of zeros.
/// Taps outside of the input read that row: a weight of zero would turn an infinity into NaN.
Tensor pixel_rows(const Tensor& tensor) {
  const Tensor last = tensor.movedim(1, -1);
  const int64_t pixels = tensor.numel() / tensor.size(1);
  const Tensor rows = at::empty({pixels + 1, tensor.size(1)},
                                tensor.options().dtype(at::toOpMathType(tensor.scalar_type())));
  rows.narrow(0, 0, pixels).view(last.sizes()).copy_(last);
  rows[pixels].zero_();
  return rows;
}

/// A row of taps for each point, from a row of points for each tap.
Tensor by_point(const Tensor& taps, int64_t points) {
  return transposed(taps.expand({-1, points})).flatten();
}

}  // namespace

Gradients grid_sample_backward(const Tensor& grad, const Tensor& input, const Tensor& grid,
                               int64_t interpolation, int64_t padding, bool align_corners,
                               std::array<bool, 2> wanted) {
  if (grad.numel() == 0) {
    return {wanted[0] ? at::zeros_like(input) : Tensor(), at::zeros_like(grid)};
  }
  const int64_t dimensions = grid.size(-1);
  const Tensor coordinates = transposed(widened(grid).reshape({-1, dimensions}));
  const int64_t points = coordinates.size(1);
  const int64_t pixels = input.numel() / input.size(1);
  const auto integers =
      grid.options().dtype(std::max(pixels, points * 64) < INT32_MAX ? at::kInt : at::kLong);
  const Tensor point = at::arange(points, integers);

  // The taps are all combinations of one tap along each axis. The grid names the last axis first.
  Tensor pixel = point.div(points / input.size(0), "trunc").unsqueeze(0);
  Tensor inside = at::ones_like(pixel, at::kBool);
  Tensor weight = coordinates.new_ones({1, 1});
  std::vector<Tensor> slopes;
  const auto times = [](const Tensor& a, const Tensor& b) {
    return a.unsqueeze(1).mul(b).flatten(0, 1);
  };
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    const int64_t size = input.size(axis + 2);
    const AxisTaps taps = taps_along(coordinates[dimensions - 1 - axis],
                                     {.size = size,
                                      .interpolation = static_cast<Interpolation>(interpolation),
                                      .padding = static_cast<Padding>(padding),
                                      .align_corners = align_corners});
    const Tensor clamped = taps.pixel.nan_to_num().clamp_(0, size - 1);
    inside = times(inside, clamped.eq(taps.pixel));
    pixel = clamped.to(integers).add(pixel.unsqueeze(1), size).flatten(0, 1);
    if (wanted[1]) {
      for (Tensor& slope : slopes) {
        slope = times(slope, taps.weight);
      }
      slopes.insert(slopes.begin(), times(weight, taps.slope));
    }
    weight = times(weight, taps.weight);
  }

  const Tensor grad_rows = pixel_rows(grad);
  Gradients result{Tensor(), at::zeros(grid.sizes(), grid.options())};
  if (wanted[0]) {
    const auto [sorted, order] = pixel.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
    const Tensor picks = at::where(inside, point, points).flatten().index_select(0, order);
    const Tensor weights = weight.nan_to_num().flatten().index_select(0, order);
    std::vector<int64_t> shape = input.movedim(1, -1).sizes().vec();
    std::get<0>(result) =
        weighted_rows(grad_rows, picks, starts_of(sorted, pixels).to(integers), weights)
            .view(shape)
            .movedim(-1, 1)
            .to(input.scalar_type())
            .contiguous();
  }
  if (wanted[1] && static_cast<Interpolation>(interpolation) != Interpolation::Nearest) {
    const Tensor input_rows = pixel_rows(input);
    const Tensor picks = by_point(at::where(inside, pixel, pixels), points);
    const Tensor starts = point.mul(pixel.size(0));
    for (int64_t i = 0; i < dimensions; ++i) {
      const Tensor change = weighted_rows(input_rows, picks, starts,
                                          by_point(slopes[static_cast<size_t>(i)], points));
      std::get<1>(result)
          .view({points, dimensions})
          .select(1, i)
          .copy_(change.mul_(grad_rows.narrow(0, 0, points)).sum(1));
    }
  }
  return result;
}

}  // namespace samestep::stand_ins
