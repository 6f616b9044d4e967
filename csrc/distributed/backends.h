// Makes the c10d backends behind a Group. The build compiles nccl.cpp if it can use NCCL,
// and no_nccl.cpp otherwise.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/launch.h"

namespace samestep {

/// What the ranks of a new backend need to find each other.
struct Meeting {
  c10::intrusive_ptr<c10d::Store> store;
  Launch launch;
  std::chrono::milliseconds timeout;
};

/// Collective. Connects the ranks through Gloo, which carries CPU tensors.
c10::intrusive_ptr<c10d::Backend> make_gloo(const Meeting& meeting);

/// Throws std::runtime_error if this build has no NCCL backend.
void require_nccl();
/// Makes the NCCL backend of a rank whose GPU is `device`. Throws as require_nccl() does.
c10::intrusive_ptr<c10d::Backend> make_nccl(const Meeting& meeting, at::Device device);

/// Whether the backend is bound by NCCL's rules: it has no tags, and one order of calls.
inline bool is_nccl(const c10d::Backend& backend) {
  return backend.getBackendName().find("nccl") != std::string::npos;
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
