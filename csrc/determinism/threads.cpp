#include "determinism/threads.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

// Resolved at load time in the runtimes that torch brings, where it has them.
extern "C" {
__attribute__((weak, visibility("default"))) void omp_set_num_threads(int);
// NOLINTNEXTLINE(readability-identifier-naming)
__attribute__((weak, visibility("default"))) int MKL_Set_Num_Threads_Local(int);
}

namespace samestep {

void for_stretches(const at::TensorBase& flat, int64_t grain,
                   const std::function<void(int64_t, int64_t)>& work) {
  if (flat.numel() <= grain) {
    work(0, flat.numel());
    return;
  }
  const auto* const first = static_cast<const char*>(flat.const_data_ptr());
  at::TensorIterator::borrowing_nullary_op(flat).for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t size) {
        const int64_t begin = (data[0] - first) / flat.element_size();
        work(begin, begin + size);
      },
      grain);
}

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
