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
    note_loader(entries, name, loader.core().rules);
    entries.texts[entry] =
        loader_text(loader.state_dict().to_json(), loader.core().progress->global_batch());
  }
}

/// The tensors under `prefix`. LibTorch's modules neither convert nor resize what they load, so a
/// form here is both dtype and shape.
Forms forms_of(const std::map<std::string, at::Tensor>& tensors, const std::string& prefix) {
  Forms forms;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) {
      forms.emplace_back(name.substr(prefix.size()), describe(tensor));
    }
  }
  return forms;
}

std::function<void()> plan_module(const Entries& entries, const std::string& name,
                                  const torch::nn::Module& module) {
  const std::string prefix = object_entry(entries, name) + "/";
  const std::map<std::string, at::Tensor> own = tensors_of(module, prefix);
  check_module(name, forms_of(entries.tensors, prefix), forms_of(own, prefix));
  return [own, &entries] {
    for (const auto& [name, tensor] : own) {
      // Equal ones are left alone: an expanded buffer cannot be written to.
      if (tensor.is_non_overlapping_and_dense() ||
          digest(tensor) != digest(entries.tensors.at(name))) {
        tensor.copy_(entries.tensors.at(name));
      }
    }
  };
}

std::function<void()> plan_loader(Entries& entries, const std::string& name,
                                  const LoaderCore& core) {
  const std::string& json = entries.texts.at(object_entry(entries, name));
  require(json.starts_with(R"({"loader":)"),
          "load_checkpoint: {} is no loader in the checkpoint. Pass the objects under the names "
          "that they were saved with.",
          name);
  const Record record = Record::parse(json);
  const State state = State::from_json(record.get("loader"));
  core.progress->check(state, identity_of(core.info()));
  note_loader(entries, name, core.rules);
  return
      [state, size = record.integer("global_batch"), &core] { core.progress->load(state, size); };
}

/// Checks that the checkpoint fits the object, and returns the step that restores it.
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
  std::vector<std::function<void()>> steps;
  Values values;
  std::vector<std::string> warnings;
  together(group, "load_checkpoint", [&] {
    for (const auto& [name, object] : objects) {
      steps.push_back(plan_object(entries, name, object));
    }
    values = values_of(entries);
    warnings = changed_settings(entries);
  });
  for (const auto& step : steps) {
    step();
  }
  for (const std::string& warning : warnings) {
    TORCH_WARN(warning);
  }
  return values;
}

}  // namespace samestep
