// Makes the c10d backends behind a Group. The build compiles nccl.cpp if it can use NCCL,
// and no_nccl.cpp otherwise.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/collectives.h"

namespace samestep {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;
using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// Collective. Connects the ranks through Gloo, which carries CPU tensors. They find each other at
/// `store`. `group` gives this rank's number, the number of ranks and the timeout.
BackendPointer make_gloo(const StorePointer& store, const Backends& group);

/// Throws std::runtime_error if this build has no NCCL backend.
void require_nccl();
/// Does the same as make_gloo() for NCCL, on the GPU `group.device`. Throws as require_nccl() does.
BackendPointer make_nccl(const StorePointer& store, const Backends& group);

/// The backends of a process group, both of which may be null.
Backends backends_of(c10d::ProcessGroup& group);
/// Does the same, but throws std::invalid_argument if both are null.
Backends usable_backends_of(c10d::ProcessGroup& group);

/// Has the library use `host`, a process group of the same ranks, for the CPU tensors of `group`,
/// which has no backend for those. A message that travelled by NCCL would make the host wait for
/// the GPU.
void lend_host_backend(const std::string& group, const std::string& host);

/// Whether the backend is bound by NCCL's rules: no tags, and the same sequence of calls on all
/// ranks. RCCL, XCCL and the libraries of other accelerators have its rules, and end as its name
/// does.
inline bool is_nccl(const c10d::Backend& backend) {
  return backend.getBackendName().find("ccl") != std::string::npos;
}

/// The same backend or store behind a shared_ptr, which Backends can hold without including c10d's
/// headers.
template <typename Target>
std::shared_ptr<Target> share(const c10::intrusive_ptr<Target>& target) {
  return {std::make_shared<c10::intrusive_ptr<Target>>(target), target.get()};
}

/// The reverse of share().
template <typename Target>
c10::intrusive_ptr<Target> unshare(const std::shared_ptr<Target>& target) {
  return c10::intrusive_ptr<Target>::reclaim_copy(target.get());
}

}  // namespace samestep
