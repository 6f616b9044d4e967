// Puts other kernels in the place of torch's for the ops in the table of alerts. An op gets its
// stand-in or, if its CUDA kernel is nondeterministic in silence, the alert that torch leaves out.

#include <ATen/Context.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/gpus.h"
#include "base/op_watch.h"
#include "determinism/guard/alerts.h"
#include "determinism/guard/registry.h"
#include "determinism/kernels/no_warnings.h"

namespace samestep {
namespace {

/// The kernel of one overload for one kind of device. Without a stand-in, it alerts.
class Override final : public c10::OperatorKernel {
 public:
  Override(const Alert& alert, const StandIn* stand_in, c10::SafeKernelFunction native)
      : alert_(alert), stand_in_(stand_in), native_(std::move(native)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::ArrayRef<c10::IValue> all = torch::jit::last(*stack, op.schema().arguments().size());
    const Arguments arguments(all.data(), all.size());
    if (alert_.concerns(arguments)) {
      if (stand_in_ != nullptr && stand_in_->can_compute(arguments)) {
        stand_in_->call(op, *stack);
        return;
      }
      if (alert_.silent()) {
        at::Context::alertNotDeterministic(alert_.site);
      }
    }
    native_.callBoxed(op, keys, stack);
  }

 private:
  const Alert& alert_;
  const StandIn* stand_in_;
  c10::SafeKernelFunction native_;
};

/// One of c10d's reductions, in a group that was made before the guard.
class WatchedSum final : public c10::OperatorKernel {
 public:
  explicit WatchedSum(c10::SafeKernelFunction native) : native_(std::move(native)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto all = torch::jit::last(*stack, op.schema().arguments().size());
    const auto argument = [&](const char* name) {
      return all[static_cast<size_t>(op.schema().argumentIndexWithName(name).value_or(0))];
    };
    // The sequence does not matter for two numbers, for integers, or for a maximum.
    const c10d::ReduceOp how = *argument("reduce_op").toCustomClass<c10d::ReduceOp>();
    if (argument("process_group").toCustomClass<c10d::ProcessGroup>()->getSize() > 2 &&
        how != c10d::ReduceOp::MAX && how != c10d::ReduceOp::MIN &&
        std::ranges::any_of(tensors_in(all[0]), &at::Tensor::is_floating_point)) {
      report_finding(
          {.op = "NCCL",
           .reason = "has added numbers in a group that was made before the guard, so it may have "
                     "done that in the switch (NVLS), in no fixed sequence",
           .count = 1,
           .advice = "Make the guard before the process group, or export NCCL_NVLS_ENABLE=0."});
    }
    native_.callBoxed(op, keys, stack);
  }

 private:
  c10::SafeKernelFunction native_;
};

c10::DispatchKey gpu_key() {
  return c10::computeDispatchKey(std::nullopt, std::nullopt, c10::Device(gpu_type()));
}

/// The overloads of the ops in the table of alerts.
const std::vector<c10::OperatorName>& overloads() {
  static const auto* const names = [] {
    auto* all = new auto(c10::Dispatcher::singleton().getAllOpNames());
    std::erase_if(*all, [](const auto& name) { return find_alert(name.name) == nullptr; });
    return all;
  }();
  return *names;
}

}  // namespace

torch::Library override_kernels(StandIns stand_ins) {
  torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const NoWarnings quiet;
  for (const c10::OperatorName& name : overloads()) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(),
                                                                   name.overload_name.c_str());
    const Alert& alert = *find_alert(name.name);
    const StandIn* stand_in = find_stand_in(name.name);
    for (const c10::DispatchKey key : std::set{gpu_key(), c10::DispatchKey::CPU}) {
      // The table tells which of CUDA's kernels are silent. Stand-ins serve any GPU.
      const bool cuda = key == c10::DispatchKey::CUDA;
      const StandIns needed = key == c10::DispatchKey::CPU ? StandIns::All : StandIns::Cuda;
      const bool replaced =
          stand_ins >= needed && stand_in != nullptr && stand_in->fits(op.schema());
      // An overload without a kernel of its own calls one that has.
      if ((replaced || (cuda && alert.silent())) && op.hasKernelForDispatchKey(key)) {
        auto kernel = std::make_unique<Override>(alert, replaced ? stand_in : nullptr,
                                                 op.getComputedKernelForDispatchKey(key));
        auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(kernel));
        library.impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(function)));
      }
    }
  }
  return library;
}

torch::Library watch_sums() {
  torch::Library library(torch::Library::IMPL, "c10d", std::nullopt, __FILE__, __LINE__);
  const NoWarnings quiet;
  for (const char* name :
       {"c10d::allreduce_", "c10d::allreduce_coalesced_", "c10d::reduce_", "c10d::reduce_scatter_",
        "c10d::_reduce_scatter_base_", "c10d::reduce_scatter_tensor_coalesced_"}) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
    if (op && op->hasKernelForDispatchKey(gpu_key())) {
      auto kernel = std::make_unique<WatchedSum>(op->getComputedKernelForDispatchKey(gpu_key()));
      library.impl(
          name,
          torch::dispatch(gpu_key(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
    }
  }
  return library;
}

}  // namespace samestep
