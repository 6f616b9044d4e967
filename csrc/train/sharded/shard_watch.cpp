#include "train/sharded/shard_watch.h"

#include <ATen/record_function.h>

#include <cmath>
#include <set>

namespace samestep {
namespace {

struct ShardWatch {
  /// The memory of the shards, which outlive the watch.
  std::set<const c10::StorageImpl*> shards;
  std::optional<at::CallbackHandle> handle;
  std::optional<std::string> sum;

  /// A DTensor shows as a subclass that Python implements.
  bool holds(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.dim() > 0 && tensor.has_storage() &&
           !tensor.key_set().has(c10::DispatchKey::Python) &&
           shards.contains(tensor.storage().unsafeGetStorageImpl());
  }
};

thread_local ShardWatch shard_watch;

std::unique_ptr<at::ObserverContext> before_op_on_shards(const at::RecordFunction& call) {
  static const std::set<std::string_view> sums{"aten::sum",
                                               "aten::mean",
                                               "aten::norm",
                                               "aten::linalg_vector_norm",
                                               "aten::_foreach_norm",
                                               "aten::std",
                                               "aten::var",
                                               "aten::dot",
                                               "aten::mv",
                                               "aten::mm",
                                               "aten::addmm",
                                               "aten::bmm"};
  const auto holds = [](const at::Tensor& tensor) { return shard_watch.holds(tensor); };
  const auto is_shard = [&](const c10::IValue& argument) {
    return argument.isTensorList() ? std::ranges::any_of(argument.toTensorVector(), holds)
                                   : argument.isTensor() && holds(argument.toTensor());
  };
  // The norm of infinite order is a maximum, which does not round.
  const auto is_infinite = [](const c10::IValue& a) {
    return a.isDouble() && std::isinf(a.toDouble());
  };
  if (!shard_watch.sum && sums.contains(call.name()) &&
      std::ranges::any_of(call.inputs(), is_shard) &&
      std::ranges::none_of(call.inputs(), is_infinite)) {
    shard_watch.sum = call.name();
  }
  return nullptr;
}

}  // namespace

void watch_update(const std::vector<at::Tensor>& shards) {
  end_shard_watch();
  for (const at::Tensor& shard : shards) {
    shard_watch.shards.insert(shard.storage().unsafeGetStorageImpl());
  }
  shard_watch.handle = at::addThreadLocalCallback(at::RecordFunctionCallback(before_op_on_shards)
                                                      .needsInputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
}

std::optional<std::string> end_shard_watch() {
  if (shard_watch.handle) {
    at::removeCallback(*shard_watch.handle);
  }
  return std::exchange(shard_watch, {}).sum;
}

}  // namespace samestep
