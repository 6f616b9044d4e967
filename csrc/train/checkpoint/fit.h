// Checks whether a checkpoint fits the objects that it is loaded into, for both C++ and
// Python. What does not fit throws std::invalid_argument. What fits but may change the bits
// gives a warning.
#pragma once

#include "base/lists.h"
#include "order/identity.h"
#include "order/plan.h"
#include "train/checkpoint/entries.h"
#include "train/model_state/model_state.h"

namespace samestep {

/// Throws unless `name` can name an object or a value. It must not be empty or contain '/', which
/// separates the levels of an entry's name. `who` names the caller in the error.
inline void check_name(std::string_view who, const std::string& name) {
  require(!name.empty() && name.find('/') == std::string::npos,
          R"({}: a name must not be empty or hold '/'; got "{}". Choose another.)", who, name);
}

/// The checkpoint's entry "run".
inline Record saved_run(const Entries& entries) {
  const auto json = entries.texts.find("run");
  return Record::parse(json == entries.texts.end() ? "{}" : json->second);
}

/// The names of the checkpoint's objects.
inline std::vector<std::string> object_names(const Entries& entries) {
  std::vector<std::string> names;
  for (const auto& [name, json] : entries_below(entries.texts, "objects/")) {
    if (name.find('/') == std::string::npos) {
      names.push_back(name);
    }
  }
  return names;
}

/// Returns the name of the entry for the object `name`. If the checkpoint has no such object, it
/// throws an error that lists the objects that it has.
inline std::string object_entry(const Entries& entries, const std::string& name) {
  require(entries.texts.contains("objects/" + name),
          "load_checkpoint: the checkpoint has no object named {}, only [{}]. Pass the objects "
          "under the names that they were saved with.",
          name, printable(joined(object_names(entries), ", ")));
  return "objects/" + name;
}

/// The parts of a module, such as its parameters, each with its name and its shape. A part that is
/// no tensor has no shape, and nor has one of the module's that can take any.
using Shapes = std::vector<std::tuple<std::string, std::optional<std::vector<int64_t>>>>;

/// Throws unless the module `name` has the same parts, of the same shapes, as the saved one. Dtypes
/// may differ: a load converts to the module's, so that a run can go on in another precision.
inline void check_module(const std::string& name, const Shapes& saved, const Shapes& own) {
  const auto described = [](const Shapes& parts) {
    std::map<std::string, std::string> texts;
    for (const auto& [part, shape] : parts) {
      texts[part] = shape ? text("of shape ({})", joined(*shape, ", ")) : "present";
    }
    return texts;
  };
  std::map<std::string, std::string> theirs = described(saved);
  std::map<std::string, std::string> ours = described(own);
  // Go through both lists, because a part may be missing from either.
  for (const Shapes* side : {&own, &saved}) {
    for (const auto& [part, shape] : *side) {
      const std::string& before = theirs.try_emplace(part, "missing").first->second;
      const std::string& now = ours.try_emplace(part, "missing").first->second;
      require(before != "missing" && (now == before || now == "present"),
              "load_checkpoint: {}.{} is {} in the checkpoint and {} in the model. Build the model "
              "as it was when it was saved.",
              name, printable(part), before, now);
    }
  }
}

/// Adds the batch size and `drop_last` of the loader `name` to this run's settings, so that a save
/// records them and a load compares them.
inline void note_loader(Entries& entries, const std::string& name, const ShardRules& rules) {
  entries.settings.add(name + ".batch_size", rules.batch_positions());
  entries.settings.add(name + ".drop_last", rules.drop_last ? "on" : "off");
  // With lanes, a position is a whole batch, so the field above is always 1 and cannot show a
  // changed batch size. The real size gets a field of its own: putting it in the field above would
  // give a false warning for every checkpoint that has 1 there.
  if (rules.lanes > 0) {
    entries.settings.add(name + ".lane_batch_size", rules.batch_size);
  }
}

/// Whether the saved run's forward passes made or resized buffers, so that a model that has just
/// been built must take its buffers' shapes from the checkpoint. Later checkpoints then say so too.
inline bool takes_buffer_shapes(const Entries& entries) {
  const bool varied = saved_run(entries).has(kVaryingBuffers);
  if (varied) {
    buffers_have_varied = true;
  }
  return varied;
}

/// Returns the text of a loader's entry, from its state as JSON and its global batch.
inline std::string loader_text(const std::string& state, int64_t global_batch) {
  return Record().add("loader", state).add("global_batch", global_batch).json();
}

/// Returns a warning for each of this run's settings that the checkpoint records differently. A
/// setting that the checkpoint does not record gives none.
inline std::vector<std::string> changed_settings(const Entries& entries) {
  const Record saved = saved_run(entries);
  std::vector<std::string> warnings = changed_platform(saved, saved.has(kSavedOnCpu));
  for (const auto& [name, value, quoted] : entries.settings.fields()) {
    if (saved.has(name) && saved.get(name) != value) {
      warnings.push_back(changed_setting(name, saved.get(name), value));
    }
  }
  return warnings;
}

}  // namespace samestep
