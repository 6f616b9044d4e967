// grid_sample(), in two and three dimensions, as a plain loop. A point is the sum of a few pixels
// times their weights, and goes through them with the last axis fastest. The gradient of an input
// pixel goes through the points in their sequence.
#include <ATen/native/GridSampler.h>
#include <ATen/native/UpSample.h>
#include <ATen/ops/zeros.h>

#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using at::native::detail::GridSamplerInterpolation;
using at::native::detail::GridSamplerPadding;

/// The pixels along one axis that a point takes, with their weights and those weights' slopes.
struct Line {
  int count = 0;
  std::array<int64_t, 4> pixels;
  std::array<float, 4> weights;
  std::array<float, 4> slopes;
};

/// A contiguous input and grid with kAxes spatial dimensions.
template <int kAxes>
class Sampler {
 public:
  Sampler(const Tensor& input, const Tensor& grid, int64_t interpolation, int64_t padding,
          bool align_corners)
      : interpolation_(static_cast<GridSamplerInterpolation>(interpolation)),
        padding_(static_cast<GridSamplerPadding>(padding)),
        align_corners_(align_corners) {
    expect(input.dim() == kAxes + 2 && grid.dim() == kAxes + 2 && grid.size(-1) == kAxes &&
           grid.size(0) == input.size(0) && grid.dtype() == input.dtype() && grid.numel() > 0 &&
           interpolation >= 0 && interpolation <= (kAxes == 2 ? 2 : 1) && padding >= 0 &&
           padding <= 2);
    input_ = dense_floats(input);
    grid_ = dense_floats(grid);
    channels_ = input.size(1);
    pixels_ = input.numel() / input.size(0) / channels_;
    points_ = grid.numel() / grid.size(0) / kAxes;
    std::ranges::copy(input.sizes().slice(2), sizes_.begin());
  }

  Tensor forward() const {
    Integers shape = {input_.size(0), channels_};
    shape.insert(shape.end(), grid_.sizes().begin() + 1, grid_.sizes().end() - 1);
    Tensor out = empty_floats(shape);
    const int64_t count = input_.size(0) * points_;
    arithmetic::for_stretches(
        count, threads(), [&, data = floats_of(out)](int64_t begin, int64_t end) {
          const float* const input = floats_of(input_);
          const float* const grid = floats_of(grid_);
          for (int64_t point = begin; point < end; ++point) {
            const Taps taps = taps_of<false>(grid + (point * kAxes));
            const int64_t image = point / points_;
            for (int64_t c = image * channels_; c < (image + 1) * channels_; ++c) {
              float sum = 0;
              for (int i = 0; i < taps.count; ++i) {
                sum += input[(c * pixels_) + taps.pixels[i]] * taps.weights[i];
              }
              data[((c - image) * points_) + point] = sum;
            }
          }
        });
    return out;
  }

  Pair backward(const Tensor& given, bool of_input) const {
    expect(given.numel() == input_.size(0) * channels_ * points_);
    const Tensor grad = dense_floats(given);
    const Tensor dx = of_input ? at::zeros(input_.sizes(), at::kFloat) : Tensor();
    const Tensor dgrid = empty_floats(grid_.sizes());
    arithmetic::for_stretches(input_.size(0), threads(), [&](int64_t begin, int64_t end) {
      const float* const input = floats_of(input_);
      const float* const dy = floats_of(grad);
      float* const inputs = of_input ? floats_of(dx) : nullptr;
      for (int64_t point = begin * points_; point < end * points_; ++point) {
        const Taps taps = taps_of<true>(floats_of(grid_) + (point * kAxes));
        const int64_t image = point / points_;
        std::array<float, kAxes> sums = {};
        for (int64_t c = image * channels_; c < (image + 1) * channels_; ++c) {
          const float g = dy[((c - image) * points_) + point];
          std::array<float, kAxes> changes = {};
          for (int i = 0; i < taps.count; ++i) {
            const int64_t pixel = (c * pixels_) + taps.pixels[i];
            if (of_input) {
              inputs[pixel] += g * taps.weights[i];
            }
            for (int axis = 0; axis < kAxes; ++axis) {
              changes[axis] += input[pixel] * taps.slopes[i][axis];
            }
          }
          for (int axis = 0; axis < kAxes; ++axis) {
            sums[axis] += g * changes[axis];
          }
        }
        std::ranges::reverse_copy(sums, floats_of(dgrid) + (point * kAxes));
      }
    });
    return {dx, dgrid};
  }

 private:
  /// All combinations of one pixel along each axis.
  struct Taps {
    int count = 0;
    std::array<int64_t, 16> pixels;
    std::array<float, 16> weights;
    std::array<std::array<float, kAxes>, 16> slopes;
  };

  int threads() const { return arithmetic::threads_for(64 * input_.size(0) * points_ * channels_); }

  Line line_of(float coordinate, int64_t size) const {
    Line line;
    // Pixels outside of the input, and positions that are not numbers, are left out.
    const auto add = [&](float pixel, float weight, float slope) {
      if (pixel >= 0 && pixel < static_cast<float>(size)) {
        line.pixels[line.count] = static_cast<int64_t>(pixel);
        line.weights[line.count] = weight;
        line.slopes[line.count++] = slope;
      }
    };
    // The cubic filter pads each of its pixels, where the others pad the position.
    const bool cubic = interpolation_ == GridSamplerInterpolation::Bicubic;
    float slope = 0;
    const float position = at::native::grid_sampler_compute_source_index_set_grad(
        coordinate, size, cubic ? GridSamplerPadding::Zeros : padding_, align_corners_, &slope);
    const float left = std::floor(position);
    if (interpolation_ == GridSamplerInterpolation::Nearest) {
      add(std::nearbyint(position), 1, 0);
    } else if (!cubic) {
      add(left, left + 1 - position, -slope);
      add(left + 1, position - left, slope);
    } else {
      std::array<float, 4> weights;
      std::array<float, 4> slopes;
      at::native::get_cubic_upsample_coefficients(weights.data(), position - left);
      at::native::get_cubic_coefficients_grad(slopes.data(), position - left);
      for (int i = 0; i < 4; ++i) {
        const float pixel = left + static_cast<float>(i - 1);
        add(at::native::compute_coordinates(pixel, size, padding_, align_corners_), weights[i],
            -slopes[i] * slope);
      }
    }
    return line;
  }

  /// The grid names the last axis first.
  template <bool kSlopes>
  Taps taps_of(const float* coordinates) const {
    std::array<Line, 3> lines;
    lines[0] = {.count = 1, .pixels = {0}, .weights = {1}, .slopes = {0}};
    for (int axis = 0; axis < kAxes; ++axis) {
      lines[3 - kAxes + axis] = line_of(coordinates[kAxes - 1 - axis], sizes_[axis]);
    }
    const auto& [z, y, x] = lines;
    Taps taps;
    for (int k = 0; k < z.count; ++k) {
      for (int j = 0; j < y.count; ++j) {
        const int64_t row = ((z.pixels[k] * sizes_[kAxes - 2]) + y.pixels[j]) * sizes_[kAxes - 1];
        const float weight = z.weights[k] * y.weights[j];
        for (int i = 0; i < x.count; ++i, ++taps.count) {
          taps.pixels[taps.count] = row + x.pixels[i];
          taps.weights[taps.count] = weight * x.weights[i];
          if constexpr (kSlopes) {
            const std::array slopes = {z.slopes[k] * y.weights[j] * x.weights[i],
                                       z.weights[k] * y.slopes[j] * x.weights[i],
                                       weight * x.slopes[i]};
            std::copy_n(slopes.end() - kAxes, kAxes, taps.slopes[taps.count].begin());
          }
        }
      }
    }
    return taps;
  }

  GridSamplerInterpolation interpolation_;
  GridSamplerPadding padding_;
  bool align_corners_;
  Tensor input_;
  Tensor grid_;
  std::array<int64_t, kAxes> sizes_;
  int64_t channels_;
  int64_t pixels_;
  int64_t points_;
};

template <int kAxes>
Tensor sample_grid(const Tensor& input, const Tensor& grid, int64_t interpolation, int64_t padding,
                   bool align_corners) {
  return rounded_as(Sampler<kAxes>(input, grid, interpolation, padding, align_corners).forward(),
                    input);
}

template <int kAxes>
Pair sample_grid_backward(const Tensor& grad, const Tensor& input, const Tensor& grid,
                          int64_t interpolation, int64_t padding, bool align_corners,
                          std::array<bool, 2> wanted) {
  const auto [dx, dgrid] =
      Sampler<kAxes>(input, grid, interpolation, padding, align_corners).backward(grad, wanted[0]);
  return {rounded_as(dx, input), rounded_as(dgrid, grid)};
}

}  // namespace

void add_sampling(Table& table) {
  table["grid_sampler_2d"] = computed_by(sample_grid<2>);
  table["grid_sampler_3d"] = computed_by(sample_grid<3>);
  table["grid_sampler_2d_backward"] = computed_by(sample_grid_backward<2>);
  table["grid_sampler_3d_backward"] = computed_by(sample_grid_backward<3>);
}

}  // namespace samestep::portable
