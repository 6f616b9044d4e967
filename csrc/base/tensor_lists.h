// Copies many tensors with few kernels. On a GPU, starting a kernel takes longer than copying a
// small tensor, and a model has hundreds of those.
#pragma once

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>

#include <map>

#include "base/lifetime.h"

namespace samestep {

/// Collects copies, and makes those on a GPU together in run(). Their tensors must not overlap.
class Copies : NotCopyable {
 public:
  void add(const at::Tensor& to, const at::Tensor& from) {
    // One pair that is not alike would send its whole list down torch's slow path.
    if (to.is_cpu() || to.device() != from.device() || to.sizes() != from.sizes() ||
        to.strides() != from.strides() || !to.is_non_overlapping_and_dense()) {
      to.copy_(from);
      return;
    }
    auto& [targets, sources] = lists_[{to.device().index(), to.scalar_type(), from.scalar_type()}];
    targets.push_back(to);
    sources.push_back(from);
  }

  /// Returns a tensor that holds a copy of `from` after run().
  at::Tensor clone(const at::Tensor& from) {
    if (from.is_cpu()) {
      return from.clone();
    }
    at::Tensor to = at::empty_like(from);
    add(to, from);
    return to;
  }

  void run() {
    for (const auto& [kind, lists] : std::exchange(lists_, {})) {
      at::_foreach_copy_(lists.first, lists.second);
    }
  }

 private:
  using Kind = std::tuple<c10::DeviceIndex, at::ScalarType, at::ScalarType>;
  std::map<Kind, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> lists_;
};

}  // namespace samestep
