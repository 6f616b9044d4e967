// Checks whether a checkpoint fits the objects that it is loaded into, for both C++ and
// Python. What does not fit throws std::invalid_argument. What fits but may change the bits
// gives a warning.
#pragma once

#include "order/plan.h"
#include "train/checkpoint/entries.h"

namespace samestep {

/// Throws unless `name` can name an object or a value. It must not be empty or contain '/', which
/// separates the levels of an entry's name. `who` names the caller in the error.
void check_name(std::string_view who, const std::string& name);

/// The checkpoint's entry "run".
Record saved_run(const Entries& entries);

/// The names of the checkpoint's objects.
std::vector<std::string> object_names(const Entries& entries);

/// Returns the name of the entry for the object `name`. If the checkpoint has no such object, it
/// throws an error that lists the objects that it has.
std::string object_entry(const Entries& entries, const std::string& name);

/// The parts of a module, such as its parameters, each with its name and its shape. A part that is
/// no tensor has no shape, and nor has one of the module's that can take any.
using Shapes = std::vector<std::tuple<std::string, std::optional<std::vector<int64_t>>>>;

/// Throws unless the module `name` has the same parts, of the same shapes, as the saved one. Dtypes
/// may differ: a load converts to the module's, so that a run can go on in another precision.
void check_module(const std::string& name, const Shapes& saved, const Shapes& own);

/// Adds the batch size and `drop_last` of the loader `name` to this run's settings, so that a save
/// records them and a load compares them.
void note_loader(Entries& entries, const std::string& name, const ShardRules& rules);

/// Whether the saved run's forward passes made or resized buffers, so that a model that has just
/// been built must take its buffers' shapes from the checkpoint. Later checkpoints then say so too.
bool takes_buffer_shapes(const Entries& entries);

/// Returns the text of a loader's entry, from its state as JSON and its global batch.
std::string loader_text(const std::string& state, int64_t global_batch);

/// Returns a warning for each of this run's settings that the checkpoint records differently. A
/// setting that the checkpoint does not record gives none.
std::vector<std::string> changed_settings(const Entries& entries);

}  // namespace samestep
