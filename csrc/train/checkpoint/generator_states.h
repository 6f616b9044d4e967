// The global generators of all ranks, as a checkpoint holds them. torch's are handled here. Python
// passes the states of NumPy's and `random`'s as bytes, and they follow the same rules.
#pragma once

#include <map>

#include "distributed/collectives.h"

namespace samestep {

/// For each generator, a matrix of bytes with a row for each rank, or with one row if all ranks had
/// the same state. Rows are padded with zeros, so a rank that lacks the generator has only those.
using GeneratorStates = std::map<std::string, at::Tensor>;
/// One rank's generators that torch does not know, each with its state.
using OtherGenerators = std::map<std::string, std::string>;

/// Collective. Returns the states of `others`, of torch's CPU generator, and of those of all
/// devices in use. `device` is this rank's own. The others are named by their distance from it, so
/// that each state comes back to the same part of the model even if the rank then has another GPU.
GeneratorStates gather_generators(const Group& group, at::Device device,
                                  const OtherGenerators& others = {});

/// What is left for the caller of restore_generators() to do.
struct OthersToRestore {
  /// If this is set, first seed all of the caller's generators with it.
  std::optional<uint64_t> key;
  /// Then give them these states.
  OtherGenerators states;
};

/// Gives this rank its saved generators. On another number of ranks, a generator gets the saved
/// state if all ranks had the same, and else a key that follows from those states and from the
/// rank. It does not communicate.
OthersToRestore restore_generators(const Group& group, at::Device device,
                                   const GeneratorStates& saved);

}  // namespace samestep
