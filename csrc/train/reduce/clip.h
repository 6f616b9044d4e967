// clip_grad_norm_() for gradients that are divided among ranks.
#pragma once

#include <samestep/train/reduce/clip.h>

#include "distributed/collectives.h"

namespace samestep {

/// This rank's shards of gradients that are divided in the same way: each of the groups cuts them
/// further. Without a group, they are whole.
struct GradientShards {
  std::vector<at::Tensor> gradients;
  std::vector<Group> groups = {};
};

/// Does what clip_grad_norm_() does, with the same bits as on the whole gradients. It is collective
/// over all the groups, so their ranks must list them in one sequence.
at::Tensor clip_shards(const std::vector<GradientShards>& all, double max_norm, double norm_type,
                       bool error_if_nonfinite);

}  // namespace samestep
