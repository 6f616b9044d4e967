// Saves and restores the parameters and buffers of a C++ or a TorchScript module.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include "base/lists.h"
#include "base/tensor_digest.h"
#include "train/checkpoint/entries.h"
#include "train/checkpoint/fit.h"

namespace samestep {

/// The shapes of the tensors whose names start with `prefix`.
inline Shapes shapes_of(const std::map<std::string, at::Tensor>& tensors,
                        const std::string& prefix) {
  return transformed(entries_below(tensors, prefix), [](const auto& entry) {
    return Shapes::value_type(entry.first, entry.second.sizes().vec());
  });
}

inline bool is_expanded(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
}

/// A module's tensors by key. They share their memory with the module.
struct ModuleParts {
  std::map<std::string, at::Tensor> parameters;
  std::map<std::string, at::Tensor> buffers;
};

inline ModuleParts parts_of(const torch::nn::Module& module) {
  const auto by_key = [](const auto& named) {
    const auto pairs = named.pairs();
    return std::map<std::string, at::Tensor>(pairs.begin(), pairs.end());
  };
  return {.parameters = by_key(module.named_parameters()),
          .buffers = by_key(module.named_buffers())};
}

inline ModuleParts parts_of(const torch::jit::Module& module) {
  const auto by_key = [](const auto& named) {
    std::map<std::string, at::Tensor> tensors;
    for (const auto& item : named) {
      tensors.emplace(item.name, item.value);
    }
    return tensors;
  };
  return {.parameters = by_key(module.named_parameters()),
          .buffers = by_key(module.named_buffers())};
}

/// Returns all of those tensors under the names of their entries.
inline std::map<std::string, at::Tensor> tensors_of(const ModuleParts& module,
                                                    const std::string& prefix) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto* named : {&module.parameters, &module.buffers}) {
    for (const auto& [key, tensor] : *named) {
      tensors.emplace(prefix + key, tensor);
    }
  }
  return tensors;
}

/// Checks that the module has the tensors that were saved under `name`, and returns the function
/// that copies them in. `entries` must outlive that function.
inline std::function<void()> plan_module(const Entries& entries, const std::string& name,
                                         const ModuleParts& module) {
  const std::string prefix = object_entry(entries, name) + "/";
  const std::map<std::string, at::Tensor> own = tensors_of(module, prefix);
  Shapes shapes = shapes_of(own, prefix);
  if (takes_buffer_shapes(entries)) {
    for (auto& [part, shape] : shapes) {
      shape = module.buffers.contains(part) ? std::nullopt : shape;
    }
  }
  check_module(name, shapes_of(entries.tensors, prefix), shapes);
  // An expanded buffer cannot be written to, because its elements share memory. So it must already
  // have the saved contents.
  for (const auto& [entry, tensor] : own) {
    require(
        !is_expanded(tensor) || digest(tensor) == digest(entries.read(entry).to(tensor.dtype())),
        "load_checkpoint: {}.{} is an expanded tensor, which cannot take the other values that the "
        "checkpoint has. Make it contiguous.",
        name, entry.substr(prefix.size()));
  }
  return [own, &entries] {
    for (const auto& [entry, tensor] : own) {
      if (tensor.sizes() != entries.tensors.at(entry).sizes()) {
        tensor.set_data(entries.read(entry).to(tensor.device()));
      } else if (!is_expanded(tensor)) {
        entries.read_into(entry, tensor);
      }
    }
  };
}

}  // namespace samestep
