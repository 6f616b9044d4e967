// Compares a checkpoint's names, shapes and settings with this run's, and words the errors.
#include "train/checkpoint/fit.h"

#include "base/lists.h"
#include "base/threads.h"
#include "order/identity.h"
#include "train/model_state/model_state.h"

namespace samestep {

Record saved_run(const Entries& entries) {
  const auto json = entries.texts.find("run");
  return Record::parse(json == entries.texts.end() ? "{}" : json->second);
}

void check_name(std::string_view who, const std::string& name) {
  require(!name.empty() && name.find('/') == std::string::npos,
          R"({}: a name must not be empty or hold '/'; got "{}". Choose another.)", who, name);
}

std::vector<std::string> object_names(const Entries& entries) {
  std::vector<std::string> names;
  for (const auto& [name, json] : entries_below(entries.texts, "objects/")) {
    if (name.find('/') == std::string::npos) {
      names.push_back(name);
    }
  }
  return names;
}

std::string object_entry(const Entries& entries, const std::string& name) {
  require(entries.texts.contains("objects/" + name),
          "load_checkpoint: the checkpoint has no object named {}, only [{}]. Pass the objects "
          "under the names that they were saved with.",
          name, printable(joined(object_names(entries), ", ")));
  return "objects/" + name;
}

void check_module(const std::string& name, const Shapes& saved, const Shapes& own) {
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

void note_loader(Entries& entries, const std::string& name, const ShardRules& rules) {
  entries.settings.add(name + ".batch_size", rules.batch_positions());
  entries.settings.add(name + ".drop_last", rules.drop_last ? "on" : "off");
  // With lanes, a position is a whole batch, so the field above is always 1 and cannot show a
  // changed batch size. The real size gets a field of its own: putting it in the field above would
  // give a false warning for every checkpoint that has 1 there.
  if (rules.lanes > 0) {
    entries.settings.add(name + ".lane_batch_size", rules.batch_size);
  }
}

bool takes_buffer_shapes(const Entries& entries) {
  const bool varied = saved_run(entries).has(kVaryingBuffers);
  if (varied) {
    buffers_have_varied = true;
  }
  return varied;
}

std::string loader_text(const std::string& state, int64_t global_batch) {
  return Record().add("loader", state).add("global_batch", global_batch).json();
}

std::vector<std::string> changed_settings(const Entries& entries) {
  const Record saved = saved_run(entries);
  std::vector<std::string> warnings;
  for (const auto& [name, value, quoted] : entries.settings.fields()) {
    // A program that has yet to make its guard or its reducer is going to train on one thread.
    const bool undecided =
        name == "threads" && saved.get(name) == "1" && guarded_threads == 0 && trained_threads == 0;
    if (saved.has(name) && saved.get(name) != value && !undecided) {
      warnings.push_back(changed_setting(name, saved.get(name), value));
    }
  }
  return warnings;
}

}  // namespace samestep
