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

c10::intrusive_ptr<c10d::Backend> make_nccl(const Meeting& meeting, at::Device device) {
  note_nccl_group();
  const auto options = Nccl::Options::create();
  options->timeout = meeting.timeout;
  c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<Nccl>(meeting.store, static_cast<int>(meeting.launch.rank),
                                static_cast<int>(meeting.launch.ranks), options);
  backend->setBoundDeviceId(device);
  return backend;
}

}  // namespace samestep
