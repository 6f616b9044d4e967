// The halves of save_checkpoint() and load_checkpoint() that a Checkpointer uses too.
#pragma once

#include <samestep/train/checkpoint/checkpoint.h>

#include "train/checkpoint/draft.h"

namespace samestep {

/// Throws std::invalid_argument if a name or a pointer is invalid.
void check_objects(std::string_view who, const Objects& objects);

/// The loaders among the objects, by name.
std::map<std::string, LoaderCore*> loaders_among(const Objects& objects);

/// Collective. Describes the objects as they are now, without copying their tensors. `of_run` tells
/// that a run will resume from them even if no loader is among them, so it needs its generators.
Draft draft_of(const Group& group, const Objects& objects, const Values& values, bool of_run);

/// Takes the states of the caller's Saveable objects, and returns their tensors.
std::vector<at::Tensor> own_tensors(const Objects& objects);

/// Throws std::invalid_argument if an optimizer among the objects trains a parameter that is not.
void require_parameters_saved(const Objects& objects);

/// Collective. Begins the loaders' journals, and warns if the ranks do not hold one model. `id` is
/// as in JournalName.
void after_save(const std::filesystem::path& path, uint64_t id, const Group& group,
                const Objects& objects);

/// Collective. Does load_checkpoint() with what read_together() has returned for `path`.
/// `of_run` is as in draft_of().
Values load_entries(Entries& entries, const std::filesystem::path& path, const Group& group,
                    const Objects& objects, const LoadOptions& options, bool of_run);

}  // namespace samestep
