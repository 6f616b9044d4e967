// What makes a load a resume, for both C++ and Python: it is whole, it brings the global generators
// back, and the steps that follow are compared with the checkpoint's journal.
#pragma once

#include <set>

#include "distributed/agreement.h"
#include "order/progress.h"
#include "train/checkpoint/entries.h"
#include "train/checkpoint/fit.h"
#include "train/checkpoint/generator_states.h"

namespace samestep {

inline constexpr const char* kGenerators = "generators/";

inline std::vector<std::string> left_out(const Entries& entries,
                                         const std::set<std::string>& names) {
  std::vector<std::string> saved = object_names(entries);
  std::erase_if(saved, [&](const std::string& name) { return names.contains(name); });
  return saved;
}

/// Adds gather_generators()'s result to a checkpoint that a run can resume from.
inline void add_generators(Entries& entries, const GeneratorStates& states) {
  for (const auto& [name, matrix] : states) {
    entries.tensors[kGenerators + name] = matrix;
  }
}

/// Reads those back. A checkpoint without them gives none.
inline GeneratorStates saved_generators(const Entries& entries) {
  GeneratorStates states;
  for (const auto& [name, form] : entries_below(entries.tensors, kGenerators)) {
    if (form.dim() == 2 && form.numel() > 0) {
      states[name] = entries.read(kGenerators + name);
    }
  }
  return states;
}

/// Throws std::invalid_argument if the checkpoint has an object that is not among `names`. Call it
/// for a strict load that names a loader and an optimizer, since that object would start anew.
inline void require_whole(const Entries& entries, const std::set<std::string>& names) {
  const std::vector<std::string> missing = left_out(entries, names);
  require(missing.empty(),
          "load_checkpoint: this load resumes a run, but leaves out the saved [{}], which would "
          "start anew. Pass all saved objects in one load, or accept that with strict=False (in "
          "C++, {{.strict = false}}).",
          printable(joined(missing, ", ")));
}

/// For a Checkpointer: those of `names` that the program has added to its objects since it saved
/// this checkpoint. They keep their present states. If it has dropped a name too, it may only have
/// renamed an object, so there are none, and the load refuses.
inline std::vector<std::string> added_since(const Entries& entries,
                                            const std::set<std::string>& names) {
  std::vector<std::string> added;
  for (const std::string& name :
       left_out(entries, names).empty() ? names : std::set<std::string>()) {
    if (!entries.texts.contains("objects/" + name) && !entries.texts.contains("values/" + name)) {
      added.push_back(name);
    }
  }
  return added;
}

inline std::string added_warning(const std::vector<std::string>& added) {
  return text(
      "samestep: the checkpoint has no [{}], so the run goes on with those objects as the program "
      "has made them. That is right only if training had not changed them yet. Otherwise start the "
      "run anew.",
      printable(joined(added, ", ")));
}

/// Whether the run that loads `names` should repeat the saved one bit for bit. It need not if it
/// takes only a part, is in the other language, or has been warned of a change of its settings.
inline bool should_repeat(const Entries& entries, const std::set<std::string>& names) {
  return left_out(entries, names).empty() && changed_settings(entries).empty() &&
         saved_run(entries).get(kLanguage) == entries.language;
}

/// Collective. Has loaders that were just loaded compare their steps with the journal of the
/// checkpoint at `path`, which rank 0 reads for all. `id` is as in JournalName. A rank that should
/// not repeat the saved run passes no loader, and then no rank compares. Messages call the
/// checkpoint `shown`.
inline void expect_journal(const Group& group, const std::filesystem::path& path, uint64_t id,
                           const std::map<std::string, Progress*>& loaders,
                           const std::string& shown) {
  std::map<std::string, std::vector<TrainedStep>> own;
  for (const auto& [name, progress] : loaders) {
    own[name] = group.rank() == 0 ? read_journal({.checkpoint = path, .id = id, .loader = name})
                                  : std::vector<TrainedStep>();
  }
  auto all = gather_values(group, "load_checkpoint", own);
  if (std::ranges::none_of(all, std::ranges::empty)) {
    for (const auto& [name, progress] : loaders) {
      progress->expect_steps(shown, all[0][name]);
    }
  }
}

}  // namespace samestep
