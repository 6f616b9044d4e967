#include "guard/alerts.h"

#include <torch/version.h>

#include <algorithm>
#include <unordered_map>

namespace samestep {
namespace {

using Arguments = c10::ArrayRef<const c10::IValue>;

bool integer_is(Arguments arguments, size_t i, int64_t value) {
  return i < arguments.size() && arguments[i].isInt() && arguments[i].toInt() == value;
}

bool tensor_at(Arguments arguments, size_t i) {
  return i < arguments.size() && arguments[i].isTensor() && arguments[i].toTensor().defined();
}

// Some ops alert only for certain arguments. The tests below find those by their index in the op's
// schema. This first one holds for floating-point and complex inputs.
bool inexact(Arguments arguments) {
  return tensor_at(arguments, 0) &&
         (arguments[0].toTensor().is_floating_point() || arguments[0].toTensor().is_complex());
}

/// Argument 3 of nll_loss2d_forward is the reduction, where 0 means 'none'.
bool reduces_loss(Arguments arguments) {
  return !integer_is(arguments, 3, 0);
}

/// Argument 7 of _embedding_bag_dense_backward is the mode, where 2 means 'max'.
bool bags_by_max(Arguments arguments) {
  return integer_is(arguments, 7, 2);
}

bool has_weights(Arguments arguments) {
  return tensor_at(arguments, 1);
}

bool along_a_dimension(Arguments arguments) {
  return arguments.size() > 2;
}

bool multiplies(Arguments arguments) {
  return arguments.size() > 4 && arguments[4].isString() && arguments[4].toStringRef() == "prod";
}

bool quantized(Arguments arguments) {
  return tensor_at(arguments, 0) && arguments[0].toTensor().is_quantized();
}

constexpr std::string_view kPool = "Use a strided convolution, or reshape and take mean or amax.";
constexpr std::string_view kResize = "Use nearest-neighbour upsampling, then a convolution.";
constexpr std::string_view kPad = "Pad with flip and cat, or with zeros.";
constexpr std::string_view kUnpool = "Write the values with index_put_ or scatter.";
constexpr std::string_view kOnCpu = "Run this op on the CPU.";

/// The rows for all supported releases of torch.
std::vector<Alert> table() {
  // NOLINTBEGIN(modernize-use-designated-initializers): one row a line.
  return {
      {"aten::avg_pool3d_backward", "AvgPool3d", kPool},
      {"aten::_adaptive_avg_pool2d_backward", "AdaptiveAvgPool2d", kPool},
      {"aten::_adaptive_avg_pool3d_backward", "AdaptiveAvgPool3d", kPool},
      {"aten::max_pool3d_with_indices_backward", "MaxPool3d", kPool, 212},
      {"aten::adaptive_max_pool2d_backward", "AdaptiveMaxPool2d", kPool},
      {"aten::fractional_max_pool2d_backward", "FractionalMaxPool2d", kPool},
      {"aten::fractional_max_pool3d_backward", "FractionalMaxPool3d", kPool},
      {"aten::max_unpool2d", "MaxUnpool1d MaxUnpool2d", kUnpool},
      {"aten::max_unpool3d", "MaxUnpool3d", kUnpool},
      {"aten::upsample_linear1d_backward", "linear", kResize},
      {"aten::upsample_bilinear2d_backward", "bilinear", kResize, 215},
      {"aten::_upsample_bilinear2d_aa_backward", "interpolate", kResize},
      {"aten::upsample_bicubic2d_backward", "bicubic", kResize},
      {"aten::_upsample_bicubic2d_aa_backward", "bicubic", kResize},
      {"aten::upsample_trilinear3d_backward", "trilinear", kResize},
      {"aten::reflection_pad1d_backward", "ReflectionPad1d", kPad},
      {"aten::reflection_pad2d_backward", "ReflectionPad2d", kPad},
      {"aten::reflection_pad3d_backward", "ReflectionPad3d", kPad},
      {"aten::nll_loss2d_forward", "NLLLoss",
       "Flatten the input to (rows, classes), or take the mean of reduction='none'.", kAlways,
       reduces_loss},
      {"aten::_ctc_loss_backward", "CTCLoss", kOnCpu, 215},
      {"aten::_embedding_bag_dense_backward", "EmbeddingBag", "Use mode 'sum' or 'mean'.", kAlways,
       bags_by_max},
      {"aten::put_", "put_", "Use index_put_ on a flat view."},
      {"aten::histc", "histc", "Use bucketize and bincount.", kAlways, inexact},
      {"aten::bincount", "bincount", "Add the weights with index_add_.", kAlways, has_weights},
      {"aten::median", "median", "Take the middle of a stable sort.", 215, along_a_dimension},
      {"aten::grid_sampler_2d_backward", "grid_sample", kOnCpu},
      {"aten::grid_sampler_3d_backward", "grid_sample", kOnCpu},
      {"aten::cumsum", "cumsum", kOnCpu, 213, inexact},
      {"aten::scatter_reduce", "scatter_reduce", "Sum logarithms instead.", kAlways, multiplies},
      {"aten::scatter_reduce_", "scatter_reduce", "Sum logarithms instead.", kAlways, multiplies},
      {"aten::resize_", "resize_", "Make a new tensor instead.", kAlways, quantized},
  };
  // NOLINTEND(modernize-use-designated-initializers)
}

}  // namespace

const std::vector<Alert>& alerts() {
  // The table is never destroyed, because ops may still run while the process exits.
  static const auto* const rows = [] {
    auto* current = new std::vector<Alert>(table());
    std::erase_if(*current, [](const Alert& alert) {
      return alert.until < (TORCH_VERSION_MAJOR * 100) + TORCH_VERSION_MINOR;
    });
    return current;
  }();
  return *rows;
}

const Alert* find_alert(std::string_view op) {
  static const auto* const by_op = [] {
    auto* map = new std::unordered_map<std::string_view, const Alert*>();
    for (const Alert& alert : alerts()) {
      map->emplace(alert.op, &alert);
    }
    return map;
  }();
  const auto found = by_op->find(op);
  return found == by_op->end() ? nullptr : found->second;
}

}  // namespace samestep
