#include "determinism/guard/alerts.h"

#include <algorithm>

namespace samestep {
namespace {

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
  // Multiplying by one number gives the same in any sequence, so the source must be a tensor.
  return tensor_at(arguments, 3) && arguments.size() > 4 && arguments[4].isString() &&
         (arguments[4].toStringRef() == "prod" || arguments[4].toStringRef() == "multiply");
}

/// Adaptive pooling's windows overlap unless the output's sizes divide the input's.
bool windows_overlap(Arguments arguments) {
  return std::ranges::any_of(std::array{-3, -2, -1}, [&](int dim) {
    const int64_t outputs = arguments[0].toTensor().size(dim);
    return outputs > 0 && arguments[1].toTensor().size(dim) % outputs != 0;
  });
}

constexpr std::string_view kPool = "Use a strided convolution, or reshape and take mean or amax.";
constexpr std::string_view kResize = "Use nearest-neighbour upsampling, then a convolution.";
constexpr std::string_view kPad = "Pad with flip and cat, or with zeros.";
constexpr std::string_view kUnpool = "Write the values with index_put_ or scatter.";
constexpr std::string_view kProduct =
    "Sum logarithms instead. A product of integers is exact, and safe to allow.";
constexpr std::string_view kIndexReduce =
    "Use scatter_reduce, for a product on logarithms. With integers it is safe to allow.";
constexpr std::string_view kMedian = "Take the middle of a stable sort.";
constexpr std::string_view kOnCpu = "Run this op on the CPU.";

/// The rows for all supported releases of torch.
std::vector<Alert> table() {
  // NOLINTBEGIN(modernize-use-designated-initializers): one row a line.
  return {
      {"aten::avg_pool3d_backward", "structured_avg_pool3d_backward", kPool},
      {"aten::_adaptive_avg_pool2d_backward", "adaptive_avg_pool2d_backward", kPool},
      {"aten::_adaptive_avg_pool3d_backward", "adaptive_avg_pool3d_backward", kPool},
      {"aten::max_pool3d_with_indices_backward", "max_pool3d_with_indices_backward", kPool},
      {"aten::adaptive_max_pool2d_backward", "adaptive_max_pool2d_backward", kPool},
      {"aten::adaptive_max_pool3d_backward", "adaptive_max_pool3d_backward", kPool, windows_overlap,
       kAlways, kAlways},
      {"aten::fractional_max_pool2d_backward", "fractional_max_pool2d_backward", kPool},
      {"aten::fractional_max_pool3d_backward", "fractional_max_pool3d_backward", kPool},
      {"aten::max_unpool2d", "max_unpooling2d_forward", kUnpool},
      {"aten::max_unpool3d", "max_unpooling3d_forward", kUnpool},
      {"aten::upsample_linear1d_backward", "linear1d_backward", kResize},
      {"aten::upsample_bilinear2d_backward", "bilinear2d_backward", kResize, nullptr, 215, 0, 211},
      {"aten::upsample_trilinear3d_backward", "trilinear3d_backward", kResize, nullptr, kAlways, 0,
       211},
      {"aten::upsample_bicubic2d_backward", "bicubic2d_backward", kResize, nullptr, kAlways, 0,
       215},
      {"aten::_upsample_bilinear2d_aa_backward", "bilinear2d_aa_backward", kResize},
      {"aten::_upsample_bicubic2d_aa_backward", "bicubic2d_aa_backward", kResize},
      {"aten::reflection_pad1d_backward", "reflection_pad1d_backward", kPad},
      {"aten::reflection_pad3d_backward", "reflection_pad3d_backward", kPad},
      {"aten::replication_pad1d_backward", "replication_pad1d", kPad, nullptr, kAlways, 0, 211},
      {"aten::replication_pad2d_backward", "replication_pad2d", kPad, nullptr, kAlways, 0, 211},
      {"aten::replication_pad3d_backward", "replication_pad3d", kPad, nullptr, kAlways, 0, 211},
      {"aten::nll_loss2d_forward", "nll_loss2d_forward",
       "Flatten the input to (rows, classes), or take the mean of reduction='none'.", reduces_loss},
      {"aten::_ctc_loss_backward", "ctc_loss_backward", kOnCpu, nullptr, 215},
      {"aten::_embedding_bag_dense_backward", "embedding_bag_backward_cuda_max",
       "Use mode 'sum' or 'mean'.", bags_by_max},
      {"aten::put_", "put_", "Use index_put_ on a flat view."},
      {"aten::histc", "histc", "Use bucketize and bincount.", inexact},
      {"aten::bincount", "bincount", "Add the weights with index_add_.", has_weights},
      {"aten::median", "median_with_indices", kMedian, along_a_dimension, 215},
      {"aten::nanmedian", "median_with_indices", kMedian, along_a_dimension, 215},
      {"aten::grid_sampler_2d_backward", "grid_sampler_2d_backward", kOnCpu},
      {"aten::grid_sampler_3d_backward", "grid_sampler_3d_backward", kOnCpu},
      {"aten::cudnn_grid_sampler_backward", "cudnn_grid_sampler_backward", kOnCpu, nullptr, kAlways,
       212},
      {"aten::scatter", "scatter_reduce_cuda_kernel", kProduct, multiplies},
      {"aten::scatter_", "scatter_reduce_cuda_kernel", kProduct, multiplies},
      {"aten::scatter_reduce", "scatter_reduce_two", kProduct, multiplies},
      {"aten::scatter_reduce_", "scatter_reduce_two", kProduct, multiplies},
      {"aten::index_reduce", "index_reduce", kIndexReduce},
      {"aten::index_reduce_", "index_reduce", kIndexReduce},
  };
  // NOLINTEND(modernize-use-designated-initializers)
}

}  // namespace

const Alerts& alerts() {
  // The table is never destroyed, because ops may still run while the process exits.
  static const auto* const rows = [] {
    auto* current = new Alerts();
    for (const Alert& alert : table()) {
      if (alert.until >= kTorch) {
        current->emplace(alert.op, alert);
      }
    }
    return current;
  }();
  return *rows;
}

const Alert* find_alert(std::string_view op) {
  const auto found = alerts().find(op);
  return found == alerts().end() ? nullptr : &found->second;
}

}  // namespace samestep
