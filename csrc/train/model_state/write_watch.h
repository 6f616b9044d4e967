// Notices that an op is about to write to a tensor. A tensor's version tells that only afterwards,
// and not at all for a write through `.data`.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <functional>

#include "base/lifetime.h"

namespace samestep {

/// While it lives, calls `before_write` with each tensor that an in-place or out= op of this thread
/// is about to write. It cannot see into fused kernels, such as those of torch.compile.
class WriteWatch : NotCopyable {
 public:
  using Callback = std::function<void(const at::Tensor&)>;

  explicit WriteWatch(Callback before_write);
  ~WriteWatch();

 private:
  Callback before_write_;
  const Callback* outer_;
  at::CallbackHandle handle_;
};

}  // namespace samestep
