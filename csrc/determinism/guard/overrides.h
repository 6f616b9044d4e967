// Puts other kernels in the place of torch's for the ops in the table of alerts: their stand-ins
// and, for the CUDA kernels that are nondeterministic in silence, the alert that torch leaves out.
#pragma once

#include <samestep/determinism/guard/guard.h>
#include <torch/library.h>

namespace samestep {

/// torch's own kernels return when this is destroyed. Only one may live at a time, and the
/// dispatcher is not made for an op that runs on another thread while its kernel changes.
class Overrides {
 public:
  explicit Overrides(StandIns stand_ins);
  StandIns stand_ins() const { return stand_ins_; }

 private:
  StandIns stand_ins_;
  torch::Library library_;
};

}  // namespace samestep
