// Uses torch's intra-op threads, and sets their count for the calling thread alone.
#pragma once

#include <ATen/core/TensorBase.h>

#include <functional>

#include "base/lifetime.h"

namespace samestep {

/// Splits the elements of a flat CPU tensor into stretches, and calls `work(begin, end)` for each
/// on torch's thread pool. A tensor of up to `grain` elements is one stretch. Unlike
/// at::parallel_for, this does not need the library to be built with OpenMP.
void for_stretches(const at::TensorBase& flat, int64_t grain,
                   const std::function<void(int64_t, int64_t)>& work);

/// Sets the intra-op thread count of the calling thread, and returns the previous count.
/// Unlike at::set_num_threads, which it falls back on without OpenMP, it is cheap and affects
/// no other thread.
int set_own_threads(int count);

/// While it lives, the calling thread's kernels use one thread. The count changes the bits of some
/// results, so a sample would otherwise depend on where it was fetched.
class OneThread : NotCopyable {
 public:
  OneThread() : before_(set_own_threads(1)) {}
  ~OneThread() { set_own_threads(before_); }

 private:
  int before_;
};

}  // namespace samestep
