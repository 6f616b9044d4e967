// Holds a TorchScript module to the rule for what a forward pass writes; see model_state.h.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "train/model_state/model_state.h"

namespace samestep {

using NamedTensor = std::pair<std::string, at::Tensor>;
using NamedTensors = std::vector<NamedTensor>;

/// Adds the module's parameters to `parameters`, and all its other tensors to `buffers`, by name.
void add_scripted(const torch::jit::Module& module, NamedTensors& parameters,
                  NamedTensors& buffers);

/// The numbers and flags of a module that a forward pass has changed, by name, as text.
std::map<std::string, std::string> changed_numbers(const torch::jit::Module& module);
/// Sets those that the module has, which then count as changed.
void set_numbers(const torch::jit::Module& module,
                 const std::map<std::string, std::string>& numbers);

/// What the attributes of some modules were bound to when a step began. A script may write
/// `self.mean = new`, whereas StepState follows the tensors that it was given.
class ScriptedAttributes {
 public:
  /// `key` is the same on all ranks, and no other module has it.
  void remember(const torch::jit::Module& module, const std::string& key);
  void forget() { slots_.clear(); }

  /// Binds each tensor's attribute to its first tensor again, which takes over the contents of the
  /// new one. Numbers and flags go back too, and their new values into `bindings`. Returns the name
  /// of any other attribute that has changed.
  std::optional<std::string> rebind(Bindings& bindings);
  /// Gives the numbers the values that rebind() has noted, on this rank or another.
  void redo(const Bindings& bindings);

 private:
  struct Slot {
    c10::intrusive_ptr<c10::ivalue::Object> owner;
    size_t index = 0;
    c10::IValue value;
    /// For a list or a dict, which can change while it stays bound, how long it was.
    size_t length = 0;
  };

  std::map<std::string, Slot> slots_;
};

}  // namespace samestep
