// Includes the whole public API. Start reading at prepare() in data/prepare.h; docs/concepts.md
// defines the words that the headers use.
//
// A call that is marked "collective" must be made by every rank of the group, in the same sequence.
// It throws std::runtime_error if another rank has died or does not arrive within the group's
// timeout. All other calls involve this process alone.
//
// The examples in the headers run as tests. They take four names as given: a `dataset` of 1,000
// examples, a `model`, its `optimizer`, and a loss function `criterion`.
#pragma once

#include <samestep/data/batch_sampler_shard.h>
#include <samestep/data/packed.h>
#include <samestep/data/prepare.h>
#include <samestep/data/sample_generator.h>
#include <samestep/data/samplers.h>
#include <samestep/data/token_files.h>
#include <samestep/determinism/digest.h>
#include <samestep/determinism/guard.h>
#include <samestep/determinism/trace.h>
#include <samestep/determinism/trace_diff.h>
#include <samestep/distributed/group.h>
#include <samestep/train/accumulation.h>
#include <samestep/train/checkpoint.h>
#include <samestep/train/clip.h>
#include <samestep/train/gradient_reducer.h>
