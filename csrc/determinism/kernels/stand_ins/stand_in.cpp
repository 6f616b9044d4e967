#include "determinism/kernels/stand_ins/stand_in.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>

#include <map>

#include "determinism/kernels/stand_ins/kernels.h"

namespace samestep {
namespace stand_ins {
namespace {

template <typename Result, typename... Args>
StandIn made_of(Result (*kernel)(Args...), bool (*serves)(Arguments) = nullptr) {
  return {.kernel = c10::KernelFunction::makeFromUnboxedRuntimeFunction(kernel),
          .arity = sizeof...(Args),
          .serves = serves};
}

// The functions below give a kernel the signature of an op.

using Ints = IntArrayRef;

template <int kDimensions>
Tensor adaptive_max_pool(const Tensor& grad, const Tensor& input, const Tensor& indices) {
  return max_pool_backward(kDimensions, grad, input, indices);
}

template <int kDimensions>
Tensor fractional_max_pool(const Tensor& grad, const Tensor& input, Ints /*kernel*/, Ints /*size*/,
                           const Tensor& indices) {
  return max_pool_backward(kDimensions, grad, input, indices);
}

Tensor max_pool3d(const Tensor& grad, const Tensor& input, Ints /*kernel*/, Ints /*stride*/,
                  Ints /*padding*/, Ints /*dilation*/, bool /*ceil_mode*/, const Tensor& indices) {
  return max_pool_backward(3, grad, input, indices);
}

Tensor max_unpool3d(const Tensor& values, const Tensor& indices, Ints size, Ints /*stride*/,
                    Ints /*padding*/) {
  return max_unpool(values, indices, size);
}

/// `Scales` has one Scale for each resized dimension.
template <Filter kFilter, typename... Scales>
StandIn resize() {
  return made_of(+[](const Tensor& grad, Ints /*output_size*/, Ints input_size, bool align_corners,
                     Scales... scales) {
    return resize_backward(kFilter, grad, input_size, align_corners, {scales...});
  });
}

/// cuDNN's only mode is bilinear, with zeros for padding and aligned corners.
Gradients cudnn_grid_sample(const Tensor& input, const Tensor& grid, const Tensor& grad) {
  return grid_sample_backward(grad, input, grid, 0, 0, /*align_corners=*/true, {true, true});
}

Tensor scatter_multiply(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                        std::string_view /*reduce*/) {
  return scatter_product(self, dim, index, source, /*include_self=*/true);
}

Tensor scatter_reduce(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                      std::string_view /*reduce*/, bool include_self) {
  return scatter_product(self, dim, index, source, include_self);
}

/// segment_reduce() multiplies only floating-point numbers.
bool no_other_product(Arguments arguments) {
  const std::string& reduce = arguments[4].toStringRef();
  return arguments[0].toTensor().is_floating_point() || (reduce != "prod" && reduce != "multiply");
}

std::map<std::string_view, StandIn> all() {
  return {
      {"_adaptive_avg_pool2d_backward", made_of(adaptive_avg_pool_backward<2>)},
      {"_adaptive_avg_pool3d_backward", made_of(adaptive_avg_pool_backward<3>)},
      {"avg_pool3d_backward", made_of(avg_pool3d_backward)},
      {"adaptive_max_pool2d_backward", made_of(adaptive_max_pool<2>)},
      {"adaptive_max_pool3d_backward", made_of(adaptive_max_pool<3>)},
      {"fractional_max_pool2d_backward", made_of(fractional_max_pool<2>)},
      {"fractional_max_pool3d_backward", made_of(fractional_max_pool<3>)},
      {"max_pool3d_with_indices_backward", made_of(max_pool3d)},
      {"max_unpool2d", made_of(max_unpool)},
      {"max_unpool3d", made_of(max_unpool3d)},
      {"upsample_linear1d_backward", resize<Filter::Linear, Scale>()},
      {"upsample_bilinear2d_backward", resize<Filter::Linear, Scale, Scale>()},
      {"upsample_trilinear3d_backward", resize<Filter::Linear, Scale, Scale, Scale>()},
      {"upsample_bicubic2d_backward", resize<Filter::Cubic, Scale, Scale>()},
      {"_upsample_bilinear2d_aa_backward", resize<Filter::SmoothLinear, Scale, Scale>()},
      {"_upsample_bicubic2d_aa_backward", resize<Filter::SmoothCubic, Scale, Scale>()},
      {"reflection_pad1d_backward", made_of(pad_backward<true>)},
      {"reflection_pad3d_backward", made_of(pad_backward<true>)},
      {"replication_pad1d_backward", made_of(pad_backward<false>)},
      {"replication_pad2d_backward", made_of(pad_backward<false>)},
      {"replication_pad3d_backward", made_of(pad_backward<false>)},
      {"grid_sampler_2d_backward", made_of(grid_sample_backward)},
      {"grid_sampler_3d_backward", made_of(grid_sample_backward)},
      {"cudnn_grid_sampler_backward", made_of(cudnn_grid_sample)},
      {"nll_loss2d_forward", made_of(nll_loss2d)},
      {"bincount", made_of(bincount)},
      {"histc", made_of(histc)},
      {"scatter", made_of(scatter_multiply, no_other_product)},
      {"scatter_reduce", made_of(scatter_reduce, no_other_product)},
      {"index_reduce", made_of(index_reduce, no_other_product)},
  };
}

}  // namespace
}  // namespace stand_ins

bool StandIn::fits(const c10::FunctionSchema& schema) const {
  return std::cmp_equal(std::ranges::count(schema.arguments(), false, &c10::Argument::is_out),
                        arity);
}

void StandIn::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  const c10::FunctionSchema& schema = op.schema();
  // The results go into the `out` arguments, or for an op in place into its first argument.
  std::vector<c10::IValue> targets = torch::jit::pop(stack, schema.arguments().size() - arity);
  if (targets.empty() && schema.is_mutable()) {
    targets.push_back(torch::jit::peek(stack, 0, arity));
  }
  // The op has passed autograd and autocast, which must not see its parts.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(c10::autocast_dispatch_keyset);
  kernel.callBoxed(op, {}, &stack);
  for (size_t i = 0; i < targets.size(); ++i) {
    c10::IValue& result = torch::jit::peek(stack, i, targets.size());
    const at::Tensor& target = targets[i].toTensor();
    TORCH_CHECK(target.dtype() == result.toTensor().dtype(), schema.name(),
                ": out must have the dtype ", result.toTensor().dtype(), "; got ", target.dtype(),
                ".");
    at::native::resize_output(target, result.toTensor().sizes());
    result = target.copy_(result.toTensor());
  }
}

const StandIn* find_stand_in(std::string_view op) {
  // The table is never destroyed, because ops may still run while the process exits.
  static const auto* const table = new auto(stand_ins::all());
  if (!op.starts_with("aten::")) {
    return nullptr;
  }
  // An op in place has the stand-in of its functional form.
  op.remove_suffix(op.ends_with('_') ? 1 : 0);
  const auto found = table->find(op.substr(6));
  return found == table->end() ? nullptr : &found->second;
}

}  // namespace samestep
