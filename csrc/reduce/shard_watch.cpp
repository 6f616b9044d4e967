#include "reduce/shard_watch.h"

#include <ATen/record_function.h>

#include <cmath>
#include <map>
#include <set>

#include "base/error.h"

namespace samestep {
namespace {

struct ShardWatch {
  /// The memory of the shards. Weak pointers keep its addresses from being used for other tensors.
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> shards;
  std::optional<at::CallbackHandle> handle;
  /// The first op that has made a sum over a sharded tensor, and the optimizer that is at work.
  std::string sum;
  std::string optimizer;
  std::optional<std::string> warning;

  void add(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.has_storage()) {
        shards.emplace(tensor.storage().unsafeGetStorageImpl(),
                       tensor.storage().getWeakStorageImpl());
      }
    }
  }

  /// Whether a tensor is one of the shards or, with `others`, any sharded tensor. That shows only
  /// as a subclass that Python implements.
  bool holds(const at::Tensor& tensor, bool others) const {
    return tensor.defined() && tensor.dim() > 0 &&
           ((others && tensor.key_set().has(c10::DispatchKey::Python)) ||
            (tensor.has_storage() && shards.contains(tensor.storage().unsafeGetStorageImpl())));
  }

  bool holds_any(const c10::IValue& argument, bool others) const {
    const auto is_shard = [&](const at::Tensor& tensor) { return holds(tensor, others); };
    return argument.isTensorList() ? std::ranges::any_of(argument.toTensorVector(), is_shard)
                                   : argument.isTensor() && is_shard(argument.toTensor());
  }

  void note_change() {
    warning = text(
        "samestep: sharded gradients were changed after a sum over shards ({}), as by torch's "
        "clip_grad_norm_. The rounding of that sum depends on the number of ranks, and so do the "
        "weights if the change used it. Use samestep.clip_grad_norm_, which also measures the "
        "norm.",
        sum);
  }
};

thread_local ShardWatch shard_watch;

std::unique_ptr<at::ObserverContext> before_op_on_shards(const at::RecordFunction& call) {
  static const std::set<std::string_view> sums{"aten::sum",
                                               "aten::mean",
                                               "aten::norm",
                                               "aten::linalg_vector_norm",
                                               "aten::_foreach_norm",
                                               "aten::_foreach_powsum",
                                               "aten::linalg__powsum",
                                               "aten::std",
                                               "aten::var",
                                               "aten::dot",
                                               "aten::mv",
                                               "aten::mm",
                                               "aten::addmm",
                                               "aten::bmm"};
  static const std::set<std::string_view> changes{
      "aten::mul_",          "aten::div_",          "aten::add_",
      "aten::sub_",          "aten::copy_",         "aten::_foreach_add_",
      "aten::_foreach_sub_", "aten::_foreach_mul_", "aten::_foreach_div_"};
  ShardWatch& watch = shard_watch;
  const auto arguments = call.inputs();
  const auto is_shard = [&](const c10::IValue& argument) {
    return watch.holds_any(argument, /*others=*/true);
  };
  // The norm of infinite order is a maximum, which does not round.
  const auto is_infinite = [](const c10::IValue& a) {
    return a.isDouble() && std::isinf(a.toDouble());
  };
  if (watch.warning) {
    return nullptr;
  }
  if (sums.contains(call.name()) && std::ranges::any_of(arguments, is_shard) &&
      std::ranges::none_of(arguments, is_infinite)) {
    watch.sum = watch.sum.empty() ? call.name() : watch.sum;
    if (!watch.optimizer.empty()) {
      watch.warning = text(
          "samestep: the optimizer {} sums over a sharded tensor ({}), as a norm or a matrix "
          "product does. The rounding of that, and so the weights, depend on the number of ranks. "
          "Use an optimizer that treats each element by itself, such as AdamW.",
          watch.optimizer, call.name());
    }
  } else if (!watch.sum.empty() && changes.contains(call.name()) &&
             watch.holds_any(arguments.front(), /*others=*/false)) {
    watch.note_change();
  }
  return nullptr;
}

}  // namespace

void watch_gradient_shards(const std::vector<at::Tensor>& gradients) {
  end_shard_watch();
  shard_watch.add(gradients);
  shard_watch.handle = at::addThreadLocalCallback(at::RecordFunctionCallback(before_op_on_shards)
                                                      .needsInputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
}

void watch_update(const std::string& name, const std::vector<at::Tensor>& parameters) {
  if (!shard_watch.handle) {
    watch_gradient_shards({});
  }
  shard_watch.add(parameters);
  shard_watch.optimizer = name;
  shard_watch.sum.clear();
}

std::optional<std::string> end_shard_watch(const std::vector<at::Tensor>& gradients) {
  const auto is_new = [](const at::Tensor& gradient) {
    return gradient.numel() > 0 && !shard_watch.holds(gradient, /*others=*/false);
  };
  if (!shard_watch.warning && !shard_watch.sum.empty() && std::ranges::any_of(gradients, is_new)) {
    shard_watch.note_change();
  }
  if (shard_watch.handle) {
    at::removeCallback(*shard_watch.handle);
  }
  return std::exchange(shard_watch, {}).warning;
}

}  // namespace samestep
