// The NCCL backend, for builds that have it. no_nccl.cpp replaces this file in the others.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else  // From torch 2.16.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "determinism/guard/registry.h"
#include "distributed/backends.h"

namespace samestep {

void require_nccl() {}

BackendPointer make_nccl(const StorePointer& store, const Backends& group) {
  // NCCL sums in a fixed sequence only if torch's deterministic mode is on as it starts.
  const TrainingGuard guard;
  const auto options = Nccl::Options::create();
  options->timeout = group.timeout;
  BackendPointer backend = c10::make_intrusive<Nccl>(store, static_cast<int>(group.rank),
                                                     static_cast<int>(group.size), options);
  backend->setBoundDeviceId(group.device);
  return backend;
}

}  // namespace samestep
