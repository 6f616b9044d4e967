// The Gloo backend. It has a file to itself because only this file is compiled against the stand-in
// headers in third_party/gloo.
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "distributed/backends.h"

namespace samestep {

c10::intrusive_ptr<c10d::Backend> make_gloo(const Meeting& meeting) {
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      meeting.store, static_cast<int>(meeting.launch.rank), static_cast<int>(meeting.launch.ranks),
      c10d::ProcessGroupGloo::Options::create_default(meeting.timeout));
}

}  // namespace samestep
