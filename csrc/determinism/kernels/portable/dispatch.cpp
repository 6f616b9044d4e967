// The kernel that stands in front of torch's, and how it gets there.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "base/error.h"
#include "base/threads.h"
#include "base/unobserved.h"
#include "determinism/kernels/no_warnings.h"
#include "determinism/kernels/portable/choice.h"
#include "determinism/kernels/portable/table.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

/// What kinds of numbers some arguments or results hold.
struct Numbers {
  bool ours = false;
  /// Other floating-point tensors, apart from a float64 number that goes with one of ours.
  bool other = false;
  bool any_float = false;
  bool complex = false;
  /// The dtype of the half-precision tensors, if there are any.
  MaybeDtype half;

  explicit Numbers(Arguments values) {
    for (const IValue& value : values) {
      if (value.isTensor()) {
        add(value.toTensor());
      } else if (value.isTensorList()) {
        for (const IValue& item : value.toListRef()) {
          add(item.toTensor());
        }
      }
      complex = complex || value.isComplexDouble();
    }
  }

  void add(const Tensor& tensor) {
    if (!tensor.defined() || at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) {
      return;
    }
    const at::ScalarType dtype = tensor.scalar_type();
    any_float = true;
    ours = ours || is_ours(dtype);
    other = other || (!is_ours(dtype) && (dtype != at::kDouble || tensor.dim() > 0));
    complex = complex || at::isComplexType(dtype);
    half = is_ours(dtype) && dtype != at::kFloat ? dtype : half;
  }
};

/// While it lives, ops are parts of a kernel. That has passed autograd, autocast and the observers,
/// none of which may see its parts.
struct InsideKernel {
  Unobserved unobserved;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard below_autocast{c10::autocast_dispatch_keyset};
};

bool has_no_elements(const IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() == 0;
}

/// Copies a result into the tensor that the caller gave for it, and returns that.
Tensor deliver(const Tensor& result, const Tensor& target) {
  if (!result.is_same(target)) {
    // A tensor that must be resized gets the strides that the op would have chosen.
    if (at::native::resize_output(target, result.sizes()) &&
        result.is_non_overlapping_and_dense()) {
      target.as_strided_(result.sizes(), result.strides());
    }
    target.copy_(result);
  }
  return target;
}

/// The kernel of one overload of an op.
class Chooser final : public c10::OperatorKernel {
 public:
  Chooser(const c10::FunctionSchema& schema, const Row* row, c10::SafeKernelFunction native)
      : row_(row),
        native_(std::move(native)),
        count_(schema.arguments().size()),
        outs_(std::ranges::count(schema.arguments(), true, &c10::Argument::is_out)),
        in_place_(outs_ == 0 && schema.name().ends_with('_') && schema.returns().size() == 1) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const Kernels kernels = kernels_in_force();
    const Arguments all = torch::jit::last(*stack, count_);
    if (row_ != nullptr && row_->is_ours != nullptr && row_->is_ours(all)) {
      TORCH_CHECK(compute(*stack), "samestep: ", op.schema().name(),
                  " got other tensors than its forward pass.");
      return;
    }
    if (kernels == Kernels::Torch || is_exact(all)) {
      native_.callBoxed(op, keys, stack);
      return;
    }
    const Numbers numbers(all);
    if (row_ != nullptr && is_portable(kernels) && (!numbers.complex || row_->takes_complex)) {
      if (row_->is_plain_loop) {
        run_plain_loop(op, keys, *stack, numbers.half);
        return;
      }
      if ((row_->checks_dtypes || (numbers.ours && !numbers.other)) && compute(*stack)) {
        return;
      }
    }
    const bool integers = row_ != nullptr && row_->exact_on_integers && !numbers.any_float;
    {
      const OwnKernels parts(Kernels::Torch);
      const auto one_thread = integers ? std::nullopt : std::make_optional<OneThread>();
      native_.callBoxed(op, keys, stack);
    }
    const Arguments results = torch::jit::last(*stack, op.schema().returns().size());
    const bool is_empty = results.size() == 1 && has_no_elements(results[0]);
    if (!is_empty && (!integers || Numbers(results).any_float)) {
      report_native_op(op.schema().name(), kernels);
    }
  }

 private:
  bool is_exact(Arguments all) const {
    if (row_ == nullptr) {
      return false;
    }
    if (row_->is_exact != nullptr && row_->is_exact(all)) {
      return !Numbers(all).complex;
    }
    // Where the main input is empty, there is nothing to round. A matrix that is added to a product
    // is empty only if the result is.
    return count_ > outs_ && has_no_elements(all[0]);
  }

  /// Runs our kernel, and returns whether it took the call.
  bool compute(torch::jit::Stack& stack) const {
    const Arguments all = torch::jit::last(stack, count_);
    const Arguments targets = in_place_ ? all.slice(0, 1) : all.slice(count_ - outs_);
    const InsideKernel inside;
    std::optional<Results> results;
    try {
      results = row_->compute({.arguments = all.slice(0, count_ - outs_),
                               .target = targets.empty() ? Tensor() : targets[0].toTensor()});
      for (size_t i = 0; results && i < targets.size(); ++i) {
        const Tensor& target = targets[i].toTensor();
        expect(target.dtype() == (*results)[i].dtype() && target.is_cpu() &&
               (!in_place_ || target.sizes() == (*results)[i].sizes()));
      }
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      return false;
    } catch (const Declined&) {
      return false;
    }
    if (!results) {
      return false;
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      (*results)[i] = deliver((*results)[i], targets[i].toTensor());
    }
    torch::jit::drop(stack, count_);
    stack.insert(stack.end(), results->begin(), results->end());
    return true;
  }

  void run_plain_loop(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack, MaybeDtype half) const {
    const InsideKernel inside;
    const std::vector<IValue> given = torch::jit::pop(stack, count_);
    const auto is_float = [](const IValue& value) {
      return value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point();
    };
    // Mixed dtypes stay as they are, for torch to refuse.
    const bool widens = half && std::ranges::all_of(given, [&](const IValue& value) {
                          return !is_float(value) || value.toTensor().scalar_type() == *half;
                        });
    std::vector<IValue> values = given;
    for (IValue& value : values) {
      value = widens && is_float(value) ? widened(value.toTensor()) : value;
    }
    if (row_->before != nullptr) {
      row_->before(values);
    }
    {
      const OwnKernels parts(Kernels::Torch);
      native_.callBoxed(op, keys, &values);
    }
    if (row_->after != nullptr) {
      row_->after(values);
    }
    for (size_t i = 0; i < values.size(); ++i) {
      if (widens && is_float(values[i])) {
        const Tensor result = values[i].toTensor();
        values[i] = in_place_ || outs_ > 0
                        ? deliver(result, given[in_place_ ? 0 : count_ - outs_ + i].toTensor())
                        : result.to(*half);
      }
      stack.push_back(std::move(values[i]));
    }
  }

  const Row* row_;
  c10::SafeKernelFunction native_;
  size_t count_;
  size_t outs_;
  bool in_place_;
};

/// "aten::add_" gives "add". The ops of other libraries keep their whole names.
std::string table_name(std::string_view op) {
  if (op.starts_with("aten::")) {
    op = op.substr(6, op.size() - 6 - (op.ends_with('_') && !op.ends_with("__") ? 1 : 0));
  }
  return std::string(op);
}

/// Whether the op's schema shows that it computes nothing: it returns a view, or no number.
bool computes_nothing(const c10::FunctionSchema& schema) {
  return !schema.is_mutable() && std::ranges::all_of(schema.returns(), [](const c10::Argument& r) {
    const c10::TypeKind kind = r.type()->kind();
    return r.alias_info() != nullptr || kind == c10::TypeKind::BoolType ||
           kind == c10::TypeKind::IntType || kind == c10::TypeKind::SymIntType;
  });
}

/// The ops that have been defined, and have not yet been given a Chooser.
class NewOps final : public c10::OpRegistrationListener {
 public:
  // The dispatcher calls these two under its own mutex, so they must not register anything.
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::scoped_lock lock(mutex_);
    names_.insert(op.operator_name());
  }
  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    const std::scoped_lock lock(mutex_);
    names_.erase(op.operator_name());
  }

  std::unordered_set<c10::OperatorName> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(names_, {});
  }

 private:
  std::mutex mutex_;
  std::unordered_set<c10::OperatorName> names_;
};

class Installer {
 public:
  Installer() {
    for (const auto add :
         {add_elementwise, add_reductions, add_products, add_convolutions, add_normalizations,
          add_attention, add_losses, add_resizing, add_plain_loops, add_random, add_optimizers,
          add_lstm, add_ctc, add_sampling, add_composed}) {
      add(table_);
    }
    auto listener = std::make_unique<NewOps>();
    new_ops_ = listener.get();
    handles_.push_back(c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
    // Workers that are forked later must find the memory that they share with this process.
    native_ops_clock();
  }

  void install() {
    const NoWarnings quiet;
    for (const c10::OperatorName& name : new_ops_->take()) {
      if (const auto op = c10::Dispatcher::singleton().findSchema(name)) {
        install(*op);
      }
    }
  }

 private:
  void install(const c10::OperatorHandle& op) {
    using c10::DispatchKey;
    const std::string name = table_name(op.schema().name());
    if (is_listed_as_exact(name) || computes_nothing(op.schema())) {
      return;
    }
    const auto found = table_.find(name);
    // Most ops without a kernel for the CPU only call other ops. These compute by themselves.
    const bool hides_kernel =
        (name == "convolution" || name == "_convolution" || name == "convolution_backward" ||
         name.starts_with("mkldnn_") || name.starts_with("_nnpack") || name == "kaiser_window" ||
         name == "ldexp" || name == "_grid_sampler_2d_cpu_fallback") &&
        op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
    for (const DispatchKey key :
         {DispatchKey::CPU, DispatchKey::SparseCPU, DispatchKey::SparseCsrCPU,
          DispatchKey::MkldnnCPU, DispatchKey::QuantizedCPU, DispatchKey::NestedTensorCPU}) {
      const bool dense = key == DispatchKey::CPU;
      if (op.hasKernelForDispatchKey(key) || (dense && hides_kernel)) {
        const Row* row = dense && found != table_.end() ? &found->second : nullptr;
        auto kernel =
            std::make_unique<Chooser>(op.schema(), row, op.getComputedKernelForDispatchKey(key));
        handles_.push_back(c10::Dispatcher::singleton().registerImpl(
            op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
            std::nullopt, nullptr, "samestep's portable kernels"));
      }
    }
  }

  Table table_;
  NewOps* new_ops_;
  std::vector<c10::RegistrationHandleRAII> handles_;
};

}  // namespace
}  // namespace samestep::portable

void samestep::install_portable_kernels() {
  immortal<portable::Installer>().install();
}
