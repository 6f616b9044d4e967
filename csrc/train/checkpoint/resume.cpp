#include "train/checkpoint/resume.h"

#include <fmt/ranges.h>

#include "base/message.h"
#include "distributed/agreement.h"
#include "train/checkpoint/fit.h"

namespace samestep {
namespace {

constexpr std::string_view kGenerators = "generators/";

std::vector<std::string> left_out(const Entries& entries, const std::set<std::string>& names) {
  std::vector<std::string> saved = object_names(entries);
  std::erase_if(saved, [&](const std::string& name) { return names.contains(name); });
  return saved;
}

}  // namespace

void add_generators(Entries& entries, const GeneratorStates& states) {
  for (const auto& [name, matrix] : states) {
    entries.tensors[std::string(kGenerators) + name] = matrix;
  }
}

GeneratorStates saved_generators(const Entries& entries) {
  GeneratorStates states;
  for (const auto& [entry, form] : entries.tensors) {
    if (entry.starts_with(kGenerators) && form.dim() == 2 && form.numel() > 0) {
      states[entry.substr(kGenerators.size())] = entries.read(entry);
    }
  }
  return states;
}

void require_whole(const Entries& entries, const std::set<std::string>& names) {
  std::vector<std::string> missing = left_out(entries, names);
  std::ranges::transform(missing, missing.begin(), [](const auto& n) { return printable(n); });
  require(missing.empty(),
          "load_checkpoint: this load resumes a run, but leaves out the saved [{}], which would "
          "start anew. Pass all saved objects in one load, or accept that with strict=False (in "
          "C++, {{.strict = false}}).",
          fmt::format("{}", fmt::join(missing, ", ")));
}

bool should_repeat(const Entries& entries, const std::set<std::string>& names) {
  return left_out(entries, names).empty() && changed_settings(entries).empty() &&
         saved_run(entries).get(kLanguage) == entries.language;
}

void expect_journal(const Group& group, const std::filesystem::path& path, uint64_t id,
                    const std::map<std::string, Progress*>& loaders) {
  Message own;
  for (const auto& [name, progress] : loaders) {
    own.put(group.rank() == 0 ? read_journal({.checkpoint = path, .id = id, .loader = name})
                              : std::vector<TrainedStep>());
  }
  const std::vector<std::string> all = agree(group, "load_checkpoint", {}, "", own.bytes);
  if (std::ranges::count(all, "") == 0) {
    Message first{.bytes = all[0]};
    for (const auto& [name, progress] : loaders) {
      progress->expect_steps(path, first.take<std::vector<TrainedStep>>());
    }
  }
}

}  // namespace samestep
