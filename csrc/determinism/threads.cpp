#include "determinism/threads.h"

#include <ATen/Parallel.h>

// Resolved at load time in the runtimes that torch brings, where it has them.
extern "C" {
__attribute__((weak, visibility("default"))) void omp_set_num_threads(int);
// NOLINTNEXTLINE(readability-identifier-naming)
__attribute__((weak, visibility("default"))) int MKL_Set_Num_Threads_Local(int);
}

namespace samestep {

int set_own_threads(int count) {
  const int before = at::get_num_threads();
  if (count == before) {
    return before;
  }
  if (omp_set_num_threads == nullptr) {
    at::set_num_threads(count);
    return before;
  }
  omp_set_num_threads(count);
  if (MKL_Set_Num_Threads_Local != nullptr) {
    MKL_Set_Num_Threads_Local(count);
  }
  return before;
}

}  // namespace samestep
