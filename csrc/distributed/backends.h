// c10d's backends. The build chooses the source file behind make_nccl().
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "runtime/launch.h"

namespace samestep {

/// What the ranks of a new backend need to find each other.
struct Meeting {
  c10::intrusive_ptr<c10d::Store> store;
  Launch launch;
  std::chrono::milliseconds timeout;
};

c10::intrusive_ptr<c10d::Backend> make_gloo(const Meeting& meeting);

/// Throws if this build has no NCCL backend.
void require_nccl();
c10::intrusive_ptr<c10d::Backend> make_nccl(const Meeting& meeting, at::Device device);

/// The same backend behind a pointer that needs none of c10d's headers.
inline std::shared_ptr<c10d::Backend> share(const c10::intrusive_ptr<c10d::Backend>& backend) {
  return {std::make_shared<c10::intrusive_ptr<c10d::Backend>>(backend), backend.get()};
}

}  // namespace samestep
