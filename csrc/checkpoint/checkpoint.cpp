// Implements save_checkpoint() and load_checkpoint() for C++ objects. A load has two phases. First
// the plan_ functions check every object against the file, and each returns a function that
// restores its object. Those are called only once all ranks have passed all checks, so a checkpoint
// that does not fit changes nothing.
#include <ATen/MemoryOverlap.h>
#include <torch/nn/module.h>

#include "base/error.h"
#include "checkpoint/fields.h"
#include "checkpoint/fit.h"
#include "data/loader_core.h"
#include "distributed/agreement.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"

namespace samestep {
namespace {

constexpr std::string_view kValues = "values/";

void check_objects(std::string_view who, const Objects& objects) {
  for (const auto& [name, object] : objects) {
    check_name(who, name);
    require(std::visit([](const auto* pointer) { return pointer != nullptr; }, object),
            "{}: {} is a null pointer. Pass an object.", who, name);
  }
}

/// Returns a module's parameters and buffers under the names of their entries. They share their
/// memory with the module.
std::map<std::string, at::Tensor> tensors_of(const torch::nn::Module& module,
                                             const std::string& prefix) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      tensors.emplace(prefix + item.key(), item.value());
    }
  }
  return tensors;
}

/// Adds an object's entries. Every object gets a text entry under its own name, which says what
/// kind of object it is and lets a load list what the file holds.
void add_object(Entries& entries, const std::string& name, const Stateful& object) {
  const std::string entry = "objects/" + name;
  if (const auto* module = std::get_if<torch::nn::Module*>(&object)) {
    entries.tensors.merge(tensors_of(**module, entry + "/"));
    entries.texts[entry] = Record().add("flat", 1).json();
  } else if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object)) {
    transfer_optimizer(Fields(entries, entry + "/", /*saving=*/true), **optimizer);
    entries.texts[entry] = Record().add("libtorch_optimizer", 1).json();
  } else {
    const LoaderBase& loader = *std::get<LoaderBase*>(object);
    note_loader(entries, name, loader.core().rules, loader.core().progress->unkeyed_draws());
    entries.texts[entry] =
        loader_text(loader.state_dict().to_json(), loader.core().progress->global_batch());
  }
}

/// Describes the tensors whose names start with `prefix`. A form here includes both dtype and
/// shape, because a C++ module is restored by copying into its tensors, which would otherwise
/// convert or broadcast silently.
Forms forms_of(const std::map<std::string, at::Tensor>& tensors, const std::string& prefix) {
  Forms forms;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) {
      forms.emplace_back(name.substr(prefix.size()), describe(tensor));
    }
  }
  return forms;
}

bool is_expanded(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
}

/// Checks that the module has the saved tensors, and returns the function that copies them in.
/// `entries` must outlive that function.
std::function<void()> plan_module(const Entries& entries, const std::string& name,
                                  const torch::nn::Module& module) {
  const std::string prefix = object_entry(entries, name) + "/";
  const std::map<std::string, at::Tensor> own = tensors_of(module, prefix);
  Forms forms = forms_of(own, prefix);
  if (takes_buffer_shapes(entries)) {
    const auto buffers = module.named_buffers();
    for (auto& [part, form] : forms) {
      form = buffers.contains(part) ? "" : form;
    }
  }
  check_module(name, forms_of(entries.tensors, prefix), forms);
  // An expanded buffer cannot be written to, because its elements share memory. So it must already
  // have the saved contents.
  for (const auto& [entry, tensor] : own) {
    require(
        !is_expanded(tensor) || digest(tensor) == digest(entries.read(entry)),
        "load_checkpoint: {}.{} is an expanded tensor, which cannot take the other values that the "
        "checkpoint has. Make it contiguous.",
        name, entry.substr(prefix.size()));
  }
  return [own, &entries] {
    for (const auto& [entry, tensor] : own) {
      if (describe(tensor) != describe(entries.tensors.at(entry))) {
        tensor.set_data(entries.read(entry).to(tensor.device()));
      } else if (!is_expanded(tensor)) {
        entries.read_into(entry, tensor);
      }
    }
  };
}

/// Checks that the saved state belongs to the loader's order, and returns the function that
/// loads it. It also adds the loader's batch size to this run's settings, so that a change
/// gives a warning.
std::function<void()> plan_loader(Entries& entries, const std::string& name, LoaderCore& core) {
  const std::string& json = entries.texts.at(object_entry(entries, name));
  require(json.starts_with(R"({"loader":)"),
          "load_checkpoint: {} is no loader in the checkpoint. Pass the objects under the names "
          "that they were saved with.",
          name);
  const Record record = Record::parse(json);
  const State state = State::from_json(record.get("loader"));
  core.check(state);
  note_loader(entries, name, core.rules, /*unkeyed_draws=*/false);
  return [state, size = record.integer("global_batch"), &core] {
    core.progress->load(state, size);
    core.workers.set_epoch(core.progress->next().epoch);
  };
}

/// Checks that the checkpoint fits the object, and returns the function that restores it.
std::function<void()> plan_object(Entries& entries, const std::string& name,
                                  const Stateful& object) {
  if (const auto* module = std::get_if<torch::nn::Module*>(&object)) {
    return plan_module(entries, name, **module);
  }
  if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object)) {
    return transfer_optimizer(Fields(entries, object_entry(entries, name) + "/", /*saving=*/false),
                              **optimizer);
  }
  return plan_loader(entries, name, std::get<LoaderBase*>(object)->core());
}

/// Returns the values that were saved beside the objects. An entry with a further '/' in its name
/// is a part of a value that Python saved, and not a value itself.
Values values_of(const Entries& entries) {
  Values values;
  const auto collect = [&](const auto& named) {
    for (const auto& [name, contents] : named) {
      if (name.starts_with(kValues) && name.find('/', kValues.size()) == std::string::npos) {
        values[name.substr(kValues.size())] = get_value(entries, name);
      }
    }
  };
  collect(entries.texts);
  collect(entries.tensors);
  return values;
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const Group& group, const Objects& objects,
                     const Values& values) {
  check_objects("save_checkpoint", objects);
  write_together(group, path, [&] {
    Entries entries;
    for (const auto& [name, object] : objects) {
      add_object(entries, name, object);
    }
    for (const auto& [name, value] : values) {
      check_name("save_checkpoint", name);
      put_value(entries, std::string(kValues) + name, value);
    }
    return entries;
  });
}

Values load_checkpoint(const std::filesystem::path& path, const Group& group,
                       const Objects& objects) {
  const Unobserved unobserved;
  check_objects("load_checkpoint", objects);
  Entries entries = read_together(group, path);
  std::vector<std::function<void()>> restores;
  Values values;
  std::vector<std::string> warnings;
  together(group, "load_checkpoint", [&] {
    for (const auto& [name, object] : objects) {
      restores.push_back(plan_object(entries, name, object));
    }
    values = values_of(entries);
    warnings = changed_settings(entries);
  });
  for (const auto& restore : restores) {
    restore();
  }
  // Warn last, so that a handler that turns warnings into exceptions cannot
  // interrupt the restoring.
  for (const std::string& warning : warnings) {
    TORCH_WARN(warning);
  }
  return values;
}

}  // namespace samestep
