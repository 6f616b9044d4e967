// All of samestep.
#pragma once

#include <samestep/data/batch_sampler_shard.h>
#include <samestep/data/packed.h>
#include <samestep/data/prepare.h>
#include <samestep/data/sample_generator.h>
#include <samestep/data/samplers.h>
#include <samestep/determinism/digest.h>
#include <samestep/determinism/guard.h>
#include <samestep/determinism/trace.h>
#include <samestep/determinism/trace_diff.h>
#include <samestep/distributed/group.h>
#include <samestep/train/checkpoint.h>
#include <samestep/train/gradient_reducer.h>
