// Compares a checkpoint's names, shapes and settings with this run's, and words the errors.
#include "checkpoint/fit.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "order/identity.h"
#include "reduce/model_state.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"

namespace samestep {
namespace {

constexpr std::string_view kBatchSize = ".batch_size";
constexpr const char* kUnkeyedDraws = ".unkeyed_draws";

Record saved_run(const Entries& entries) {
  const auto json = entries.texts.find("run");
  return Record::parse(json == entries.texts.end() ? "{}" : json->second);
}

/// Whether the checkpoint holds what looks like the state of torch's generator. A program that
/// saves that itself will put it back, and then does repeat its draws.
bool holds_generator(const Entries& entries) {
  const Unobserved unobserved;
  const std::string form = describe(at::detail::createCPUGenerator().get_state());
  return std::ranges::any_of(entries.tensors,
                             [&](const auto& entry) { return describe(entry.second) == form; });
}

}  // namespace

void check_name(std::string_view who, const std::string& name) {
  require(!name.empty() && name.find('/') == std::string::npos,
          R"({}: a name must not be empty or hold '/'; got "{}". Choose another.)", who, name);
}

std::string object_entry(const Entries& entries, const std::string& name) {
  const std::string prefix = "objects/";
  std::string saved;
  for (const auto& [entry, json] : entries.texts) {
    if (entry.starts_with(prefix) && entry.find('/', prefix.size()) == std::string::npos) {
      saved += (saved.empty() ? "" : ", ") + printable(entry.substr(prefix.size()));
    }
  }
  require(entries.texts.contains(prefix + name),
          "load_checkpoint: the checkpoint has no object named {}, only [{}]. Pass the objects "
          "under the names that they were saved with.",
          name, saved);
  return prefix + name;
}

void check_module(const std::string& name, const Forms& saved, const Forms& own) {
  // This maps each part to its form in the checkpoint and its form in the module.
  std::map<std::string, std::pair<std::optional<std::string>, std::optional<std::string>>> parts;
  for (const auto& [part, form] : saved) {
    parts[part].first = form;
  }
  for (const auto& [part, form] : own) {
    parts[part].second = form;
  }
  const auto shown = [](const auto& form) {
    return form == "" ? "present" : form.value_or("missing");
  };
  // Go through both lists, because a part may be missing from either.
  for (const Forms* side : {&own, &saved}) {
    for (const auto& [part, form] : *side) {
      const auto& [theirs, ours] = parts.at(part);
      require(theirs && (ours == theirs || ours == ""),
              "load_checkpoint: {}.{} is {} in the checkpoint and {} in the model. Build the model "
              "as it was when it was saved.",
              name, printable(part), shown(theirs), shown(ours));
    }
  }
}

void note_loader(Entries& entries, const std::string& name, const ShardRules& rules,
                 bool unkeyed_draws) {
  if (unkeyed_draws) {
    entries.facts.add(name + kUnkeyedDraws, "yes");
  }
  entries.settings.add(name + std::string(kBatchSize), rules.batch_positions());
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
    buffers_have_varied() = true;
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
    if (saved.has(name) && saved.get(name) != value) {
      warnings.push_back(changed_setting(name, saved.get(name), value));
    }
    // Only the loaders that are being loaded have a batch size among this run's settings.
    if (name.ends_with(kBatchSize) &&
        saved.has(name.substr(0, name.size() - kBatchSize.size()) + kUnkeyedDraws) &&
        !holds_generator(entries)) {
      warnings.emplace_back(
          "samestep: the run that saved this checkpoint drew from the global generators between "
          "its steps, outside the reducer. This run will draw other numbers there, so its weights "
          "differ if they depend on those. Draw inside the loss function, or seed the generators "
          "at each step, as prepare(seed_steps=True) does in Python.");
    }
  }
  return warnings;
}

}  // namespace samestep
