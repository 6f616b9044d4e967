// interpolate(), as weighted sums along one axis after the other. The forward pass begins with the
// last axis, and the backward pass ends with it. The weights are those of the stand-ins.
#include "determinism/kernels/portable/tensors.h"
#include "determinism/kernels/stand_ins/taps.h"

namespace samestep::portable {
namespace {

using stand_ins::Filter;

/// Replaces the dimension `dim` of a contiguous float32 tensor by the axis's inputs.
Tensor weigh_along(const Tensor& x, int64_t dim, const stand_ins::Axis& axis) {
  const stand_ins::TapLists lists = stand_ins::lists_by_input(axis);
  const std::vector<float> weights(lists.weights.begin(), lists.weights.end());
  Integers shape = x.sizes().vec();
  shape[dim] = axis.inputs;
  Tensor out = empty_floats(shape);
  math().weigh({.outer = c10::multiply_integers(x.sizes().slice(0, dim)),
                .inputs = x.size(dim),
                .outputs = axis.inputs,
                .inner = c10::multiply_integers(x.sizes().slice(dim + 1)),
                .starts = lists.starts.data(),
                .picks = lists.picks.data(),
                .weights = weights.data()},
               floats_of(x), floats_of(out));
  return out;
}

/// The row of the op that resizes this many dimensions, or of its backward pass.
Row resizing_row(Filter filter, int64_t dimensions, bool backward) {
  const auto compute = [=](const Call& call) -> std::optional<Results> {
    const Tensor& x = call.arguments[0].toTensor();
    const Integers outputs = call.arguments[1].toIntVector();
    expect(x.dim() == dimensions + 2 && std::ssize(outputs) == dimensions &&
           std::ranges::min(outputs) > 0);
    const Integers shape = backward ? call.arguments[2].toIntVector() : x.sizes().vec();
    expect(std::ssize(shape) == x.dim() && x.sizes().slice(0, 2).equals({shape[0], shape[1]}) &&
           std::ranges::min(shape) > 0 && (!backward || x.sizes().slice(2) == outputs));
    const Arguments options = call.arguments.slice(backward ? 3 : 2);
    std::vector<stand_ins::Scale> scales;
    for (const IValue& scale : options.slice(1)) {
      scales.push_back(scale.toOptional<double>());
    }
    std::vector<stand_ins::Axis> axes = stand_ins::resized_axes(
        filter, x, at::IntArrayRef(shape).slice(2), outputs, options[0].toBool(), scales);
    const at::MemoryFormat format = x.suggest_memory_format();
    if (axes.empty()) {
      return Results{x.clone(format)};
    }
    // A tensor with its channels last is taken as it lies in memory.
    const bool last = format != at::MemoryFormat::Contiguous;
    Tensor sums = dense_floats(last ? x.movedim(1, -1) : x);
    for (int64_t turn = 0; turn < dimensions; ++turn) {
      const int64_t d = backward ? turn : dimensions - 1 - turn;
      if (!backward) {
        axes[d].inputs = outputs[d];
        for (stand_ins::Tap& tap : axes[d].taps) {
          std::swap(tap.input, tap.output);
        }
      }
      sums = weigh_along(sums, d + (last ? 1 : 2), axes[d]);
    }
    return Results{rounded_as(last ? sums.movedim(-1, 1) : sums, x)};
  };
  // torch resizes images of bytes with weights that it computes in floating point.
  return {.compute = compute, .exact_on_integers = false};
}

}  // namespace

void add_resizing(Table& table) {
  for (const auto& [name, filter, dimensions] :
       {std::tuple("upsample_linear1d", Filter::Linear, 1),
        {"upsample_bilinear2d", Filter::Linear, 2},
        {"upsample_trilinear3d", Filter::Linear, 3},
        {"upsample_bicubic2d", Filter::Cubic, 2},
        {"_upsample_bilinear2d_aa", Filter::SmoothLinear, 2},
        {"_upsample_bicubic2d_aa", Filter::SmoothCubic, 2}}) {
    table[name] = resizing_row(filter, dimensions, /*backward=*/false);
    table[name + std::string("_backward")] = resizing_row(filter, dimensions, /*backward=*/true);
  }
}

}  // namespace samestep::portable
