// The Gloo backend. It has a file to itself because only this file is compiled against the stand-in
// headers in third_party/gloo.
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "distributed/backends.h"

namespace samestep {

BackendPointer make_gloo(const StorePointer& store, const Backends& group) {
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, static_cast<int>(group.rank), static_cast<int>(group.size),
      c10d::ProcessGroupGloo::Options::create_default(group.timeout));
}

}  // namespace samestep
