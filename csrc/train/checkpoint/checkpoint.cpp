// Implements save_checkpoint() and load_checkpoint() for C++ objects. A load has two phases. First
// the plan_ functions check every object against the file, and each returns a function that
// restores its object. Those are called only once all ranks have passed all checks, so a checkpoint
// that does not fit changes nothing.
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include "base/error.h"
#include "base/unobserved.h"
#include "data/loader/loader_core.h"
#include "distributed/agreement.h"
#include "train/checkpoint/fields.h"
#include "train/checkpoint/fit.h"
#include "train/checkpoint/module_state.h"
#include "train/checkpoint/objects.h"
#include "train/checkpoint/optimizer_exchange.h"
#include "train/checkpoint/own_values.h"
#include "train/checkpoint/resume.h"
#include "train/checkpoint/unsaved.h"
#include "train/model_state/scripted.h"
#include "train/reduce/open_step.h"

namespace samestep {
namespace {

constexpr const char* kValues = "values/";
constexpr const char* kNumbers = "numbers/";
constexpr const char* kLibTorchScheduler = "libtorch_scheduler";

/// The text of the entry of an object of this kind.
std::string marked(const char* kind) {
  return Record().add(kind, 1).json();
}

template <typename... Cases>
struct Overloaded : Cases... {  // NOLINT(misc-multiple-inheritance): it joins lambdas.
  using Cases::operator()...;
};

/// The object as a Saveable, or null if it is none.
Saveable* saveable_of(const Stateful& object) {
  return std::visit(Overloaded{[](auto* pointer) { return dynamic_cast<Saveable*>(pointer); },
                               [](LoaderBase* /*loader*/) -> Saveable* { return nullptr; },
                               [](torch::jit::Module* /*module*/) -> Saveable* { return nullptr; },
                               [](detail::OnlySaveable only) { return only.pointer; }},
                    object);
}

template <typename Object>
concept AnyModule = requires(Object module) { module.named_parameters(); };

/// Adds an object's entries. Every object gets a text entry under its own name, which says what
/// kind of object it is and lets a load list what the file holds.
void add_object(Entries& entries, const std::string& name, const Stateful& object) {
  const std::string entry = "objects/" + name;
  const Fields fields(entries, entry + "/", /*saving=*/true);
  const Saveable* saveable = saveable_of(object);
  const Overloaded add{[&]<AnyModule Module>(Module* module) {
                         entries.tensors.merge(tensors_of(parts_of(*module), entry + "/"));
                         return marked("flat");
                       },
                       [&](torch::optim::Optimizer* optimizer) {
                         if (saveable != nullptr) {
                           return marked(kOwnValues);
                         }
                         transfer_optimizer(fields, *optimizer);
                         return marked(kLibTorchOptimizer);
                       },
                       [&](LoaderBase* loader) {
                         const LoaderCore& core = loader->core();
                         note_loader(entries, name, core.rules);
                         return loader_text(loader->state_dict().to_json(),
                                            core.progress->global_batch());
                       },
                       [&](torch::optim::LRScheduler* scheduler) {
                         transfer_scheduler(fields, *scheduler, saveable != nullptr);
                         return marked(kLibTorchScheduler);
                       },
                       [&](detail::OnlySaveable /*only*/) { return marked(kOwnValues); }};
  entries.texts[entry] = std::visit(add, object);
  if (const auto* scripted = std::get_if<torch::jit::Module*>(&object)) {
    for (const auto& [key, number] : changed_numbers(**scripted)) {
      entries.texts[text("{}{}/{}", kNumbers, name, key)] = Record().add("number", number).json();
    }
  }
  if (saveable != nullptr) {
    add_own_values(entries, name, *saveable);
  }
}

/// Checks that the saved state belongs to the loader's order, and returns the function that
/// loads it. It also adds the loader's batch size to this run's settings, so that a change
/// gives a warning.
std::function<void()> plan_loader(Entries& entries, const std::string& name, LoaderCore& core,
                                  std::vector<std::string>& warnings) {
  const std::string& json = entries.texts.at(object_entry(entries, name));
  require(json.starts_with(R"({"loader":)"),
          "load_checkpoint: {} is no loader in the checkpoint. Pass the objects under the names "
          "that they were saved with.",
          name);
  const Record record = Record::parse(json);
  const State state = State::from_json(record.get("loader"));
  if (std::optional<std::string> warning = core.check(state)) {
    warnings.push_back(std::move(*warning));
  }
  note_loader(entries, name, core.rules);
  return [state, size = record.integer("global_batch"), &core] { core.load(state, size); };
}

/// Checks that the checkpoint fits the object, apart from any values of a Saveable, and returns the
/// function that restores it.
std::function<void()> plan_object(Entries& entries, const std::string& name, const Stateful& object,
                                  std::vector<std::string>& warnings) {
  using Restore = std::function<void()>;
  const std::string entry = object_entry(entries, name);
  const Fields fields(entries, entry + "/", /*saving=*/false);
  const bool saveable = saveable_of(object) != nullptr;
  const Overloaded plan{
      [&]<AnyModule Module>(Module* module) {
        return plan_module(entries, name, parts_of(*module));
      },
      [&](torch::optim::Optimizer* optimizer) -> Restore {
        if (saveable) {
          return [] {};
        }
        add_libtorch_fields(entries, entry);
        return transfer_optimizer(fields, *optimizer);
      },
      [&](LoaderBase* loader) { return plan_loader(entries, name, loader->core(), warnings); },
      [&](torch::optim::LRScheduler* scheduler) {
        return transfer_scheduler(fields, *scheduler, saveable);
      },
      [](detail::OnlySaveable /*only*/) -> Restore { return [] {}; }};
  return std::visit(plan, object);
}

/// The tensors of the modules among the objects, by name.
std::map<std::string, at::Tensor> module_tensors(const Objects& objects) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [name, object] : objects) {
    const std::string prefix = name + ".";
    std::visit(Overloaded{[&]<AnyModule Module>(Module* module) {
                            tensors.merge(tensors_of(parts_of(*module), prefix));
                          },
                          [](auto /*other*/) {}},
               object);
  }
  return tensors;
}

/// Those that a reducer keeps equal on all ranks.
std::map<std::string, at::Tensor> shared_tensors(const Group& group, const Objects& objects) {
  std::map<std::string, at::Tensor> tensors = module_tensors(objects);
  const auto reduced = reduced_tensors(group);
  std::erase_if(tensors, [&](const auto& named) {
    return !reduced.contains(named.second.unsafeGetTensorImpl());
  });
  return tensors;
}

}  // namespace

void check_objects(std::string_view who, const Objects& objects) {
  const Overloaded is_set{[](const auto* pointer) { return pointer != nullptr; },
                          [](detail::OnlySaveable only) { return only.pointer != nullptr; }};
  for (const auto& [name, object] : objects) {
    check_name(who, name);
    require(std::visit(is_set, object), "{}: {} is a null pointer. Pass an object.", who, name);
  }
}

std::map<std::string, LoaderCore*> loaders_among(const Objects& objects) {
  std::map<std::string, LoaderCore*> loaders;
  for (const auto& [name, object] : objects) {
    if (const auto* loader = std::get_if<LoaderBase*>(&object)) {
      loaders[name] = &(*loader)->core();
    }
  }
  return loaders;
}

std::vector<at::Tensor> own_tensors(const Objects& objects) {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, object] : objects) {
    const Saveable* saveable = saveable_of(object);
    for (const auto& [key, value] : saveable != nullptr ? saveable->state_dict() : Values()) {
      if (const auto* tensor = std::get_if<at::Tensor>(&value)) {
        tensors.push_back(*tensor);
      }
    }
  }
  return tensors;
}

void require_parameters_saved(const Objects& objects) {
  const auto saved =
      transformed(module_tensors(objects), [](const auto& named) { return named.second; });
  for (const auto& [name, object] : objects) {
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object);
    if (optimizer == nullptr) {
      continue;
    }
    for (const auto& group : (*optimizer)->param_groups()) {
      // The caller's own objects are asked only if the modules do not have all parameters.
      if (unsaved_parameter(name, group.params(), saved, {})) {
        if (const auto what =
                unsaved_parameter(name, group.params(), saved, own_tensors(objects))) {
          refuse_unsaved(*what);
        }
      }
    }
  }
}

Draft draft_of(const Group& group, const Objects& objects, const Values& values, bool of_run) {
  const Unobserved unobserved;
  // Only rank 0's objects count, so the others may have passed none, and must take part anyway.
  const GeneratorStates generators = gather_generators(group, group.device());
  Draft draft;
  together(group, "save_checkpoint", [&] {
    if (group.rank() > 0) {
      return;
    }
    Entries entries;
    for (const auto& [name, object] : objects) {
      add_object(entries, name, object);
    }
    for (const auto& [name, value] : values) {
      check_name("save_checkpoint", name);
      put_value(entries, kValues + name, value);
    }
    if (of_run || !loaders_among(objects).empty()) {
      add_generators(entries, generators);
    }
    draft = Draft(std::move(entries), {});
  });
  return draft;
}

void after_save(const std::filesystem::path& path, uint64_t id, const Group& group,
                const Objects& objects) {
  for (const auto& [name, loader] : loaders_among(objects)) {
    loader->progress->begin_journal({.checkpoint = path, .id = id, .loader = name},
                                    /*writes=*/group.rank() == 0);
  }
  if (group.size() > 1) {
    warn_of(compare_models(group, shared_tensors(group, objects)));
  }
}

void save_checkpoint(const std::filesystem::path& path, const Group& group, const Objects& objects,
                     const Values& values) {
  check_objects("save_checkpoint", objects);
  const auto loaders = transformed(
      loaders_among(objects),
      [](const auto& named) -> const Progress* { return named.second->progress.get(); });
  const auto save = [=] {
    const Written written = draft_of(group, objects, values, /*of_run=*/false).write(group, path);
    after_save(path, written.checksum, group, objects);
  };
  if (OpenStep* step = OpenStep::find(loaders)) {
    step->save(path.string(), save);
  } else {
    save();
  }
}

Values load_checkpoint(const std::filesystem::path& path, const Group& group,
                       const Objects& objects, const LoadOptions& options) {
  check_objects("load_checkpoint", objects);
  Entries entries = read_together(group, path);
  return load_entries(entries, path, group, objects, options, /*of_run=*/false);
}

Values load_entries(Entries& entries, const std::filesystem::path& path, const Group& group,
                    const Objects& objects, const LoadOptions& options, bool of_run) {
  const Unobserved unobserved;
  std::vector<std::function<void()>> restores;
  Values values;
  std::vector<std::string> warnings;
  const std::map<std::string, LoaderCore*> loaders = loaders_among(objects);
  const bool resumes = of_run || !loaders.empty();
  std::set<std::string> names;
  GeneratorStates generators;
  together(group, "load_checkpoint", [&] {
    bool has_optimizer = false;
    for (const auto& [name, object] : objects) {
      restores.push_back(plan_object(entries, name, object, warnings));
      if (const auto* scripted = std::get_if<torch::jit::Module*>(&object)) {
        auto numbers = entries_below(entries.texts, text("{}{}/", kNumbers, name));
        for (auto& [key, json] : numbers) {
          json = Record::parse(json).get("number");
        }
        restores.emplace_back([numbers, module = *scripted] { set_numbers(*module, numbers); });
      }
      names.insert(name);
      has_optimizer = has_optimizer || std::holds_alternative<torch::optim::Optimizer*>(object);
    }
    if (options.strict && has_optimizer && !loaders.empty()) {
      require_whole(entries, names);
    }
    values = values_below(entries, kValues);
    append(warnings, changed_settings(entries));
    generators = resumes ? saved_generators(entries) : GeneratorStates();
  });
  // The caller's own code may refuse a state halfway, so it goes first, where it can be undone.
  OwnLoads own;
  together(group, "load_checkpoint", [&] {
    for (const auto& [name, object] : objects) {
      if (Saveable* saveable = saveable_of(object)) {
        own.load(entries, name, *saveable);
      }
    }
  });
  own.keep();
  for (const auto& restore : restores) {
    restore();
  }
  if (resumes) {
    note_resume(saved_run(entries));
  }
  restore_generators(group, group.device(), generators);
  std::map<std::string, Progress*> checked;
  if (warnings.empty() && should_repeat(entries, names)) {
    for (const auto& [name, loader] : loaders) {
      checked[name] = loader->progress.get();
    }
  }
  expect_journal(group, path, entries.file->file.checksum(), checked, path);
  // Warn last, so that a handler that turns warnings into exceptions cannot
  // interrupt the restoring.
  for (const std::string& warning : warnings) {
    TORCH_WARN(warning);
  }
  return values;
}

}  // namespace samestep
