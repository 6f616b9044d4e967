#include "train/checkpoint/resume.h"

#include "distributed/agreement.h"
#include "train/checkpoint/fit.h"

namespace samestep {
namespace {

constexpr const char* kGenerators = "generators/";

std::vector<std::string> left_out(const Entries& entries, const std::set<std::string>& names) {
  std::vector<std::string> saved = object_names(entries);
  std::erase_if(saved, [&](const std::string& name) { return names.contains(name); });
  return saved;
}

}  // namespace

void add_generators(Entries& entries, const GeneratorStates& states) {
  for (const auto& [name, matrix] : states) {
    entries.tensors[kGenerators + name] = matrix;
  }
}

GeneratorStates saved_generators(const Entries& entries) {
  GeneratorStates states;
  for (const auto& [name, form] : entries_below(entries.tensors, kGenerators)) {
    if (form.dim() == 2 && form.numel() > 0) {
      states[name] = entries.read(kGenerators + name);
    }
  }
  return states;
}

void require_whole(const Entries& entries, const std::set<std::string>& names) {
  const std::vector<std::string> missing = left_out(entries, names);
  require(missing.empty(),
          "load_checkpoint: this load resumes a run, but leaves out the saved [{}], which would "
          "start anew. Pass all saved objects in one load, or accept that with strict=False (in "
          "C++, {{.strict = false}}).",
          printable(joined(missing, ", ")));
}

bool should_repeat(const Entries& entries, const std::set<std::string>& names) {
  return left_out(entries, names).empty() && changed_settings(entries).empty() &&
         saved_run(entries).get(kLanguage) == entries.language;
}

void expect_journal(const Group& group, const std::filesystem::path& path, uint64_t id,
                    const std::map<std::string, Progress*>& loaders) {
  std::map<std::string, std::vector<TrainedStep>> own;
  for (const auto& [name, progress] : loaders) {
    own[name] = group.rank() == 0 ? read_journal({.checkpoint = path, .id = id, .loader = name})
                                  : std::vector<TrainedStep>();
  }
  auto all = gather_values(group, "load_checkpoint", own);
  if (std::ranges::none_of(all, std::ranges::empty)) {
    for (const auto& [name, progress] : loaders) {
      progress->expect_steps(path, all[0][name]);
    }
  }
}

}  // namespace samestep
