// The intra-op thread count of the calling thread alone.
#pragma once

namespace samestep {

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
