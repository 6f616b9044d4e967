#include <torch/nn/module.h>

#include "data/loader_core.h"
#include "determinism/digests.h"
#include "determinism/unobserved.h"
#include "distributed/agreement.h"
#include "order/error.h"
#include "train/fields.h"

namespace samestep {
namespace {

constexpr std::string_view kValues = "values/";

void check_name(std::string_view who, const std::string& name) {
  require(!name.empty() && name.find('/') == std::string::npos,
          R"({}: a name must not be empty or hold '/'; got "{}". Choose another.)", who, name);
}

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

Record batch_sizes(const Objects& objects) {
  Record run;
  for (const auto& [name, object] : objects) {
    if (const auto* loader = std::get_if<LoaderBase*>(&object)) {
      run.add(name + ".batch_size", (*loader)->core().rules.batch_size);
    }
  }
  return run;
}

void add_object(Entries& entries, const std::string& entry, const Stateful& object) {
  if (const auto* module = std::get_if<torch::nn::Module*>(&object)) {
    entries.tensors.merge(tensors_of(**module, entry + "/"));
    entries.texts[entry] = Record().add("flat", 1).json();
  } else if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object)) {
    transfer_optimizer(Fields(entries, entry + "/", /*saving=*/true), **optimizer);
    entries.texts[entry] = Record().add("libtorch_optimizer", 1).json();
  } else {
    const LoaderBase& loader = *std::get<LoaderBase*>(object);
    entries.texts[entry] = Record()
                               .add("loader", loader.state_dict().to_json())
                               .add("global_batch", loader.core().global_batch)
                               .json();
  }
}

std::function<void()> plan_module(const Entries& entries, const std::string& prefix,
                                  const torch::nn::Module& module) {
  const std::map<std::string, at::Tensor> own = tensors_of(module, prefix);
  const auto form = [](const auto& tensors, const std::string& name) {
    return tensors.contains(name) ? describe(tensors.at(name)) : "missing";
  };
  for (const auto* tensors : {&own, &entries.tensors}) {
    for (const auto& [name, tensor] : *tensors) {
      require(!name.starts_with(prefix) || form(entries.tensors, name) == form(own, name),
              "load_checkpoint: {} is {} in the checkpoint and {} in the model. Build the model as "
              "it was when it was saved.",
              printable(name), form(entries.tensors, name), form(own, name));
    }
  }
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

std::function<void()> plan_loader(const std::string& name, const std::string& json,
                                  LoaderCore& core) {
  require(json.starts_with(R"({"loader":)"),
          "load_checkpoint: {} is no loader in the checkpoint. Pass the objects under the names "
          "that they were saved with.",
          name);
  const Record record = Record::parse(json);
  const State state = State::from_json(record.get("loader"));
  core.check(state);
  return [state, global_batch = record.integer("global_batch"), &core] {
    core.load(state);
    core.global_batch = global_batch;
    core.global_batch_loaded = global_batch > 0;
  };
}

/// Checks that the checkpoint fits the object, and returns the step that restores it.
std::function<void()> plan_object(Entries& entries, const std::string& name,
                                  const Stateful& object) {
  const std::string entry = "objects/" + name;
  require(
      entries.texts.contains(entry),
      "load_checkpoint: the checkpoint has no object named {}. Pass the objects under the names "
      "that they were saved with.",
      name);
  if (const auto* module = std::get_if<torch::nn::Module*>(&object)) {
    return plan_module(entries, entry + "/", **module);
  }
  if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object)) {
    return transfer_optimizer(Fields(entries, entry + "/", /*saving=*/false), **optimizer);
  }
  return plan_loader(name, entries.texts.at(entry), std::get<LoaderBase*>(object)->core());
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
  const Unobserved unobserved;
  check_objects("save_checkpoint", objects);
  // Before the file is touched, so that a call on one rank alone replaces nothing.
  agree(group.peers(), "save_checkpoint", {}, "");
  together(group.peers(), "save_checkpoint", [&] {
    if (group.rank() != 0) {
      return;
    }
    Entries entries;
    for (const auto& [name, object] : objects) {
      add_object(entries, "objects/" + name, object);
    }
    for (const auto& [name, value] : values) {
      check_name("save_checkpoint", name);
      put_value(entries, std::string(kValues) + name, value);
    }
    write_entries(path, entries, batch_sizes(objects));
  });
}

Values load_checkpoint(const std::filesystem::path& path, const Group& group,
                       const Objects& objects) {
  const Unobserved unobserved;
  check_objects("load_checkpoint", objects);
  Entries entries = read_together(group.peers(), path);
  std::vector<std::function<void()>> steps;
  Values values;
  std::vector<std::string> warnings;
  together(group.peers(), "load_checkpoint", [&] {
    for (const auto& [name, object] : objects) {
      steps.push_back(plan_object(entries, name, object));
    }
    values = values_of(entries);
    warnings = changed_settings(entries, batch_sizes(objects));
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
