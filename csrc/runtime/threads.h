// torch's intra-op threads, and their count for the calling thread alone.
#pragma once

#include <ATen/core/TensorBase.h>

#include <functional>

namespace samestep {

/// Calls `work(begin, end)` on torch's thread pool for stretches, of at least `grain` elements, of
/// a flat CPU tensor. Unlike at::parallel_for, it does not need this library to be built with
/// OpenMP.
void for_stretches(const at::TensorBase& flat, int64_t grain,
                   const std::function<void(int64_t, int64_t)>& work);

/// Returns the previous count. Unlike at::set_num_threads, it is cheap and leaves other threads be.
int set_own_threads(int count);

/// Runs the calling thread's kernels on one thread while it lives: the count changes bits.
class OneThread {
 public:
  OneThread() : before_(set_own_threads(1)) {}
  ~OneThread() { set_own_threads(before_); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;

 private:
  int before_;
};

}  // namespace samestep
