// What makes a load a resume, for both C++ and Python: it is whole, it brings the global generators
// back, and the steps that follow are compared with the checkpoint's journal.
#pragma once

#include <set>

#include "order/progress.h"
#include "train/checkpoint/entries.h"
#include "train/checkpoint/generator_states.h"

namespace samestep {

/// Adds gather_generators()'s result to a checkpoint that has a loader.
void add_generators(Entries& entries, const GeneratorStates& states);

/// Reads those back. A checkpoint without them gives none.
GeneratorStates saved_generators(const Entries& entries);

/// Throws std::invalid_argument if the checkpoint has an object that is not among `names`. Call it
/// for a strict load that names a loader and an optimizer, since that object would start anew.
void require_whole(const Entries& entries, const std::set<std::string>& names);

/// Whether the run that loads `names` should repeat the saved one bit for bit. It need not if it
/// takes only a part, is in the other language, or has been warned of a change of its settings.
bool should_repeat(const Entries& entries, const std::set<std::string>& names);

/// Collective. Has loaders that were just loaded compare their steps with the journal of the
/// checkpoint at `path`, which rank 0 reads for all. `id` is as in JournalName. A rank that should
/// not repeat the saved run passes no loader, and then no rank compares.
void expect_journal(const Group& group, const std::filesystem::path& path, uint64_t id,
                    const std::map<std::string, Progress*>& loaders);

}  // namespace samestep
