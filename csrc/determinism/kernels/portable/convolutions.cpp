// Convolutions, as matrix products whose axes run through the images. Nothing is unfolded in
// memory: only the padding is made real, as zeros.
//
// An output's terms go through its group's input channels, and for each through the kernel. An
// input's gradient goes through the group's output channels, and for each through those places of
// the kernel that reach this input. A weight's gradient goes through the images and their pixels. A
// transposed convolution is the gradient of an ordinary one's input.
#include <numeric>

#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using arithmetic::Axis;
using arithmetic::Matrices;

/// Images are viewed as [image][group][channel][pixels...], and weights as
/// [group][output channel][input channel][kernel...]. So these are the first dimension of each's
/// pixels.
constexpr int64_t kPixels = 3;

/// An ordinary convolution of float32 tensors that are viewed like that.
class Convolution {
 public:
  Convolution(const Tensor& weight, const Integers& stride, const Integers& padding,
              const Integers& dilation, int64_t groups)
      : dimensions_(weight.dim() - 2),
        groups_(groups),
        stride_(for_each_dimension(stride, 1)),
        padding_(for_each_dimension(padding, 0)),
        dilation_(for_each_dimension(dilation, 1)),
        kernel_(weight.sizes().slice(2).vec()),
        // A vector would be nearly empty if it held the channels of one group.
        narrow_(groups >= 4 && std::min(weight.size(0) / groups, weight.size(1)) <= 2) {}

  /// One number stands for all dimensions.
  Integers for_each_dimension(const Integers& given, int64_t least) const {
    expect((given.size() == 1 || std::ssize(given) == dimensions_) &&
           std::ranges::min(given) >= least);
    return given.size() == 1 ? Integers(dimensions_, given[0]) : given;
  }

  /// How many pixels of the padded input a kernel spans.
  int64_t reach(int64_t d) const { return (dilation_[d] * (kernel_[d] - 1)) + 1; }

  int64_t output_size(int64_t d, int64_t inputs) const {
    expect(inputs + (2 * padding_[d]) >= reach(d));
    return ((inputs + (2 * padding_[d]) - reach(d)) / stride_[d]) + 1;
  }

  int64_t input_size(int64_t d, int64_t outputs, int64_t extra) const {
    const int64_t size = ((outputs - 1) * stride_[d]) + reach(d) + extra - (2 * padding_[d]);
    expect(size > 0 && extra < std::max(stride_[d], dilation_[d]));
    return size;
  }

  Tensor images(const Tensor& tensor) const { return widened(tensor).unflatten(1, {groups_, -1}); }
  Tensor weights(const Tensor& tensor) const { return widened(tensor).unflatten(0, {groups_, -1}); }

  void forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& y) const {
    const Tensor weight = arranged(w, 0);
    for_some_images(x, y, [&](const Tensor& from, const Tensor& to) {
      const Tensor input = arranged(from, 1, padding_, padding_);
      const Matrices right{.data = floats_of(weight),
                           .batch = axis_of(weight, 0, 1),
                           .rows = axis_of(weight, 2, weight.dim()),
                           .columns = axis_of(weight, 1, 2)};
      write(to, 1, bias, [&](const Tensor& out, const Matrices& addend) {
        multiply(windows(input, out), right, pixel_rows(out), addend);
      });
    });
  }

  void input_gradient(const Tensor& dy, const Tensor& w, const Tensor& bias,
                      const Tensor& dx) const {
    Integers before(dimensions_);
    Integers after(dimensions_);
    int64_t phases = 1;
    for (int64_t d = 0; d < dimensions_; ++d) {
      before[d] = std::max<int64_t>(reach(d) - 1 - padding_[d], 0) / stride_[d];
      after[d] = std::max<int64_t>(
          ((dx.size(kPixels + d) - 1 + padding_[d]) / stride_[d]) + 1 - dy.size(kPixels + d), 0);
      phases *= stride_[d];
    }
    const Tensor weight = arranged(w, 0);
    for_some_images(dy, dx, [&](const Tensor& from, const Tensor& to) {
      const Tensor grad = arranged(from, 1, before, after);
      // The bias is added afterwards, since no product covers the pixels that no kernel reaches.
      write(to, 1, {}, [&](const Tensor& out, const Matrices& /*addend*/) {
        for (int64_t phase = 0; phase < phases; ++phase) {
          input_gradient_in_phase(phase, grad, before, weight, out);
        }
      });
      if (bias.defined()) {
        to.add_(along_channels(bias));
      }
    });
  }

  void weight_gradient(const Tensor& x, const Tensor& dy, const Tensor& dw) const {
    const Tensor input = arranged(x, 1, padding_, padding_);
    const Tensor grad = arranged(dy, 1);
    Matrices left = windows(input, grad);
    std::swap(left.rows, left.columns);
    // For few terms, torch's kernels are more accurate here than elsewhere, and shorter chains are
    // too.
    const int64_t chain = left.columns.size() <= 4096 ? arithmetic::kChain / 2 : arithmetic::kChain;
    write(dw, 0, {}, [&](const Tensor& out, const Matrices& /*addend*/) {
      multiply(left, pixel_rows(grad),
               {.data = floats_of(out),
                .batch = axis_of(out, 0, 1),
                .rows = axis_of(out, 2, out.dim()),
                .columns = axis_of(out, 1, 2)},
               {}, chain);
    });
  }

 private:
  void multiply(const Matrices& left, const Matrices& right, const Matrices& out,
                const Matrices& addend = {}, int64_t chain = arithmetic::kChain) const {
    (narrow_ ? math().multiply_narrow : math().multiply)(
        {.left = left, .right = right, .out = out, .addend = addend, .chain = chain});
  }

  /// Calls `work` on so many images at a time that their copies stay in the cache.
  template <typename Work>
  void for_some_images(const Tensor& from, const Tensor& to, const Work& work) const {
    const int64_t images = from.size(0);
    const int64_t parts = std::clamp<int64_t>(std::max(from.numel(), to.numel()) >> 20, 1, images);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t begin = images * part / parts;
      const int64_t end = images * (part + 1) / parts;
      work(from.slice(0, begin, end), to.slice(0, begin, end));
    }
  }

  /// A tensor in the layout that the product wants, in which narrow groups are innermost.
  Tensor empty_like_product(Integers sizes, int64_t group_dim) const {
    if (!narrow_) {
      return empty_floats(sizes);
    }
    std::rotate(sizes.begin() + group_dim, sizes.begin() + group_dim + 1, sizes.end());
    return empty_floats(sizes).movedim(-1, group_dim);
  }

  /// The tensor with zeros before and after its pixels, in a layout that the product can take.
  Tensor arranged(const Tensor& tensor, int64_t group_dim, const Integers& before = {},
                  const Integers& after = {}) const {
    Integers sizes = tensor.sizes().vec();
    for (size_t d = 0; d < before.size(); ++d) {
      sizes[kPixels + d] += before[d] + after[d];
    }
    const bool pads = tensor.sizes() != sizes;
    if (!pads && (!narrow_ || tensor.stride(group_dim) == 1)) {
      return tensor;
    }
    Tensor whole = empty_like_product(sizes, group_dim);
    int64_t start = 0;
    for (size_t d = 0; d < before.size(); ++d) {
      start += before[d] * whole.strides()[kPixels + d];
    }
    if (pads) {
      whole.zero_();
    }
    copy_floats(whole.as_strided(tensor.sizes(), whole.strides(), start), tensor);
    return whole;
  }

  Tensor along_channels(const Tensor& bias) const {
    Integers shape(kPixels + dimensions_, 1);
    shape[1] = groups_;
    shape[2] = -1;
    return dense_floats(bias).view(shape);
  }

  /// Has `product(out, addend)` fill `result`, or a tensor in a better layout which is then copied.
  template <typename Product>
  void write(const Tensor& result, int64_t group_dim, const Tensor& bias,
             const Product& product) const {
    const bool direct = !narrow_ || result.stride(group_dim) == 1;
    const Tensor out = direct ? result : empty_like_product(result.sizes().vec(), group_dim);
    const Tensor addend = bias.defined() ? along_channels(bias).expand_as(out) : bias;
    product(out, bias.defined() && !narrow_ ? pixel_rows(addend) : Matrices());
    if (bias.defined() && narrow_) {
      out.add_(addend);
    }
    if (!direct) {
      copy_floats(result, out);
    }
  }

  /// A matrix for each group, with a row for each pixel of each image and a column for each
  /// channel.
  Matrices pixel_rows(const Tensor& images) const {
    Matrices m{.data = floats_of(images),
               .batch = axis_of(images, 1, 2),
               .rows = axis_of(images, 0, 1),
               .columns = axis_of(images, 2, 3)};
    for (int64_t d = kPixels; d < kPixels + dimensions_; ++d) {
      m.rows = m.rows.then(images.size(d), images.stride(d));
    }
    return m;
  }

  /// The same with a row for each pixel of `output`, which holds the padded inputs under its
  /// kernel.
  Matrices windows(const Tensor& input, const Tensor& output) const {
    Matrices m = pixel_rows(input);
    m.rows = axis_of(input, 0, 1);
    for (int64_t d = 0; d < dimensions_; ++d) {
      m.rows = m.rows.then(output.size(kPixels + d), stride_[d] * input.stride(kPixels + d));
      m.columns = m.columns.then(kernel_[d], dilation_[d] * input.stride(kPixels + d));
    }
    return m;
  }

  /// The inputs whose indices leave the same remainders, when divided by the strides, are reached
  /// by the same places of the kernel. So they are one product. `phase` numbers those remainders.
  void input_gradient_in_phase(int64_t phase, const Tensor& grad, const Integers& before,
                               const Tensor& weight, Tensor out) const {
    Matrices left = pixel_rows(grad);
    left.rows = axis_of(grad, 0, 1);
    Matrices right{.data = floats_of(weight),
                   .batch = axis_of(weight, 0, 1),
                   .rows = axis_of(weight, 1, 2),
                   .columns = axis_of(weight, 2, 3)};
    bool reached = true;
    for (int64_t d = 0; d < dimensions_; ++d) {
      const int64_t stride = stride_[d];
      const int64_t first = phase % stride;
      phase /= stride;
      out = out.slice(kPixels + d, first, std::nullopt, stride);
      int64_t tap = 0;
      while (tap < kernel_[d] && (first + padding_[d] - (tap * dilation_[d])) % stride != 0) {
        ++tap;
      }
      reached = reached && tap < kernel_[d];
      if (!reached || out.numel() == 0) {
        continue;
      }
      const int64_t step = stride / std::gcd(stride, dilation_[d]);
      const int64_t taps = at::divup(kernel_[d] - tap, step);
      const int64_t pixel = grad.stride(kPixels + d);
      left.data += (before[d] + ((first + padding_[d] - (tap * dilation_[d])) / stride)) * pixel;
      left.rows = left.rows.then(out.size(kPixels + d), pixel);
      left.columns = left.columns.then(taps, -step * dilation_[d] / stride * pixel);
      right.data += tap * weight.stride(kPixels + d);
      right.rows = right.rows.then(taps, step * weight.stride(kPixels + d));
    }
    if (!reached) {
      out.zero_();
    } else if (out.numel() > 0) {
      multiply(left, right, pixel_rows(out));
    }
  }

  int64_t dimensions_;
  int64_t groups_;
  Integers stride_;
  Integers padding_;
  Integers dilation_;
  Integers kernel_;
  bool narrow_;
};

void expect_fit(const Tensor& input, const Tensor& weight, bool transposed, int64_t groups) {
  expect(weight.dim() >= 3 && weight.dim() <= 5 && input.dim() == weight.dim() && groups > 0 &&
         input.dtype() == weight.dtype() && weight.numel() > 0 && weight.size(0) % groups == 0 &&
         input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups));
}

/// The results have their channels last if the input or the weight has.
at::MemoryFormat format_of(const Tensor& input, const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

Integers output_shape(const Convolution& ordinary, const Tensor& input, const Tensor& weight,
                      bool transposed, const Integers& output_padding, int64_t groups) {
  Integers shape = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  const Integers extra = transposed ? ordinary.for_each_dimension(output_padding, 0) : Integers();
  for (int64_t d = 0; d < input.dim() - 2; ++d) {
    shape.push_back(transposed ? ordinary.input_size(d, input.size(d + 2), extra[d])
                               : ordinary.output_size(d, input.size(d + 2)));
  }
  return shape;
}

Tensor convolve(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                const Integers& stride, const Integers& padding, const Integers& dilation,
                bool transposed, const Integers& output_padding, int64_t groups) {
  expect_fit(input, weight, transposed, groups);
  const Convolution ordinary(weight, stride, padding, dilation, groups);
  const Integers shape = output_shape(ordinary, input, weight, transposed, output_padding, groups);
  expect(!bias ||
         (bias->dim() == 1 && bias->size(0) == shape[1] && bias->dtype() == input.dtype()));
  const Tensor out = empty_floats(shape, format_of(input, weight));
  (ordinary.*(transposed ? &Convolution::input_gradient : &Convolution::forward))(
      ordinary.images(input), ordinary.weights(weight), bias.value_or(Tensor()),
      ordinary.images(out));
  return rounded_as(out, input);
}

Triple convolve_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                         const IValue& /*bias_sizes*/, const Integers& stride,
                         const Integers& padding, const Integers& dilation, bool transposed,
                         const Integers& output_padding, int64_t groups,
                         std::array<bool, 3> wanted) {
  expect_fit(input, weight, transposed, groups);
  const Convolution ordinary(weight, stride, padding, dilation, groups);
  expect(grad.sizes() == output_shape(ordinary, input, weight, transposed, output_padding, groups));
  const at::MemoryFormat format = format_of(input, weight);
  const Tensor dense = dense_floats(grad, grad.suggest_memory_format());
  const Tensor dy = ordinary.images(dense);
  Tensor dx;
  Tensor dw;
  Tensor db;
  if (wanted[1]) {
    dw = empty_floats(weight.sizes(), format);
    const Tensor x = ordinary.images(input);
    ordinary.weight_gradient(transposed ? dy : x, transposed ? x : dy, ordinary.weights(dw));
  }
  if (wanted[0]) {
    dx = empty_floats(input.sizes(), format);
    (ordinary.*(transposed ? &Convolution::forward : &Convolution::input_gradient))(
        dy, ordinary.weights(weight), {}, ordinary.images(dx));
  }
  if (wanted[2]) {
    db = sums_of(Term::Value, dense, Dimensions().set().reset(1)).resize_({grad.size(1)});
  }
  return {rounded_as(dx, input), rounded_as(dw, weight), rounded_as(db, weight)};
}

}  // namespace

void add_convolutions(Table& table) {
  table["convolution"] = table["_convolution"] = computed_by(convolve);
  table["convolution_backward"] = computed_by(convolve_backward);
}

}  // namespace samestep::portable
