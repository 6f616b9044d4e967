#include "base/threads.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <dlfcn.h>

namespace samestep {

void for_stretches(const at::TensorBase& flat, int64_t grain,
                   const std::function<void(int64_t, int64_t)>& work) {
  if (flat.numel() <= grain) {
    work(0, flat.numel());
    return;
  }
  // TensorIterator's loop is compiled into torch, with torch's threading. It passes pointers, which
  // are turned back into indices here.
  const auto* const first = static_cast<const char*>(flat.const_data_ptr());
  at::TensorIterator::borrowing_nullary_op(flat).for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t size) {
        const int64_t begin = (data[0] - first) / flat.element_size();
        work(begin, begin + size);
      },
      grain);
}

int set_own_threads(int count) {
  // Look the setters up in the OpenMP and MKL runtimes that torch has loaded. Either may be absent.
  static const auto set_omp =
      reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  static const auto set_mkl =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  const int before = at::get_num_threads();
  if (count == before) {
    return before;
  }
  if (set_omp == nullptr) {
    at::set_num_threads(count);
    return before;
  }
  set_omp(count);
  if (set_mkl != nullptr) {
    set_mkl(count);
  }
  return before;
}

}  // namespace samestep
