// Whether a checkpoint fits the objects that it is loaded into, for both languages. What does not
// fit throws std::invalid_argument. What fits but may change the bits gives a warning.
#pragma once

#include "checkpoint/entries.h"
#include "order/plan.h"

namespace samestep {

/// Throws, in the name of `who`, unless `name` can name an object or a value.
void check_name(std::string_view who, const std::string& name);

/// The name of the object's entry. Throws if the checkpoint has no such object.
std::string object_entry(const Entries& entries, const std::string& name);

/// The parts of a module, each with its form, such as its shape, in words. An empty form stands for
/// a part that takes any.
using Forms = std::vector<std::tuple<std::string, std::string>>;

/// Throws unless the module `name` has the same parts, of the same forms, as the saved one.
void check_module(const std::string& name, const Forms& saved, const Forms& own);

/// Adds the batch size of the loader `name` to this run's settings.
void note_loader(Entries& entries, const std::string& name, const ShardRules& rules);

/// The entry that saves a loader's state, which is JSON, and its global batch.
std::string loader_text(const std::string& state, int64_t global_batch);

/// A warning for each of this run's settings that the checkpoint records differently. A setting
/// that an older checkpoint does not record gives none.
std::vector<std::string> changed_settings(const Entries& entries);

}  // namespace samestep
