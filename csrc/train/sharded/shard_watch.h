// Notices an optimizer that sums over its own part of a sharded tensor, as if that were the whole.
// What it then computes depends on the number of ranks. Sums over a DTensor are no fault, because
// the Python package makes them on the whole tensor.
//
// Each thread has at most one watch. It cannot see into fused kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <set>

#include "base/op_watch.h"

namespace samestep {

class ShardWatch {
 public:
  /// The shards outlive the watch.
  explicit ShardWatch(const std::vector<at::Tensor>& shards) {
    for (const at::Tensor& shard : shards) {
      shards_.insert(shard.storage().unsafeGetStorageImpl());
    }
  }

  void before_op(const at::RecordFunction& call) {
    static const std::set<std::string_view> sums{"sum",
                                                 "mean",
                                                 "norm",
                                                 "std",
                                                 "var",
                                                 "dot",
                                                 "mv",
                                                 "mm",
                                                 "addmm",
                                                 "bmm",
                                                 "linalg_vector_norm",
                                                 "_foreach_norm"};
    // A DTensor shows as a subclass that Python implements.
    const auto is_shard = [&](const at::Tensor& tensor) {
      return tensor.dim() > 0 && !tensor.key_set().has(c10::DispatchKey::Python) &&
             shards_.contains(tensor.storage().unsafeGetStorageImpl());
    };
    const auto has_shard = [&](const auto& a) {
      return std::ranges::any_of(tensors_in(a), is_shard);
    };
    // The norm of infinite order is a maximum, which does not round.
    const auto is_infinite = [](const auto& a) { return a.isDouble() && std::isinf(a.toDouble()); };
    const std::string_view op = call.name();
    if (!first_sum && op.starts_with("aten::") && sums.contains(op.substr(6)) &&
        std::ranges::any_of(call.inputs(), has_shard) &&
        std::ranges::none_of(call.inputs(), is_infinite)) {
      first_sum = op;
    }
  }

  std::optional<std::string> first_sum;

 private:
  std::set<const c10::StorageImpl*> shards_;
  OpWatch<ShardWatch> watch_{*this};
};

/// It is a plain pointer, because torch's own state may be gone when a thread's is destroyed.
inline thread_local ShardWatch* shard_watch = nullptr;

/// Ends the watch, and returns the first op that has summed over a shard, if any.
inline std::optional<std::string> end_shard_watch() {
  const std::unique_ptr<ShardWatch> watch(std::exchange(shard_watch, nullptr));
  return watch ? watch->first_sum : std::nullopt;
}

/// Starts to watch this thread's ops on these shards.
inline void watch_update(const std::vector<at::Tensor>& shards) {
  end_shard_watch();
  shard_watch = new ShardWatch(shards);
}

}  // namespace samestep
