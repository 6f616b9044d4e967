// Replaces nccl.cpp in builds without NCCL. Asking for the backend gives an error with the remedy.
#include "base/error.h"
#include "distributed/backends.h"

namespace samestep {

void require_nccl() {
  fail<std::runtime_error>(
      "from_env: CUDA tensors on several ranks need the NCCL backend, and this samestep was built "
      "without it. Install the CUDA toolkit and rebuild with -DSAMESTEP_NCCL=ON (for a wheel, "
      "run samestep build), or pass {{.device = torch::kCPU}}.");
}

BackendPointer make_nccl(const StorePointer& /*store*/, const Backends& /*group*/) {
  require_nccl();
  return {};
}

}  // namespace samestep
