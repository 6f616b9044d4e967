// Saves and restores the parameters and buffers of a C++ or a TorchScript module.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include "train/checkpoint/entries.h"

namespace samestep {

/// A module's tensors by key. They share their memory with the module.
struct ModuleParts {
  std::map<std::string, at::Tensor> parameters;
  std::map<std::string, at::Tensor> buffers;
};

ModuleParts parts_of(const torch::nn::Module& module);
ModuleParts parts_of(const torch::jit::Module& module);

/// Returns all of those tensors under the names of their entries.
std::map<std::string, at::Tensor> tensors_of(const ModuleParts& module, const std::string& prefix);

/// Checks that the module has the tensors that were saved under `name`, and returns the function
/// that copies them in. `entries` must outlive that function.
std::function<void()> plan_module(const Entries& entries, const std::string& name,
                                  const ModuleParts& module);

}  // namespace samestep
