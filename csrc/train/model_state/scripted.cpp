#include "train/model_state/scripted.h"

#include <samestep/train/reduce/gradient_reducer.h>

#include "base/error.h"
#include "base/lists.h"
#include "base/record.h"
#include "base/unobserved.h"

namespace samestep {
namespace {

using ScriptObject = c10::intrusive_ptr<c10::ivalue::Object>;

/// Calls `visit(owner, index, name)` for each attribute of the module and of those in it.
template <typename Visit>
void for_each_slot(const torch::jit::Module& module, const Visit& visit) {
  for (const auto& [path, inner] : module.named_modules()) {
    const ScriptObject owner = inner._ivalue();
    for (size_t i = 0; i < owner->slots().size(); ++i) {
      visit(owner, i, (path.empty() ? "" : path + ".") + owner->type()->getAttributeName(i));
    }
  }
}

size_t length_of(const c10::IValue& value) {
  if (value.isList()) {
    return value.toListRef().size();
  }
  return value.isGenericDict() ? value.toGenericDict().size() : 0;
}

bool unchanged(const c10::IValue& before, const c10::IValue& now) {
  return before.isSameIdentity(now) || before.is(now) ||
         (before.isString() && now.isString() && before == now);
}

bool is_number(const c10::IValue& value) {
  return value.isInt() || value.isDouble() || value.isBool();
}

std::string number_text(const c10::IValue& value) {
  if (value.isDouble()) {
    return text("{:#}", value.toDouble());
  }
  return value.isBool() ? text("{}", value.toBool()) : text("{}", value.toInt());
}

using WeakObject = c10::weak_intrusive_ptr<c10::ivalue::Object>;
/// The attributes that set_number() has set. The weak pointers keep their owners' addresses from
/// being used again.
using ChangedNumbers = Locked<std::set<std::pair<WeakObject, size_t>>>;

void set_number(const ScriptObject& owner, size_t index, const std::string& number) {
  const c10::IValue& before = owner->getSlot(index);
  if (before.isDouble()) {
    owner->setSlot(index, std::strtod(number.c_str(), nullptr));
  } else if (before.isInt()) {
    owner->setSlot(index, parse_integer<int64_t>(number).value_or(before.toInt()));
  } else if (before.isBool()) {
    owner->setSlot(index, number == "true");
  }
  ChangedNumbers()->emplace(WeakObject(owner), index);
}

}  // namespace

std::vector<at::Tensor> parameters_of(const torch::jit::Module& module) {
  return distinct(transformed(module.parameters(), std::identity()));
}

void add_scripted(const torch::jit::Module& module, NamedTensors& parameters,
                  NamedTensors& buffers) {
  for (const auto& [name, parameter] : module.named_parameters()) {
    parameters.emplace_back(name, parameter);
  }
  for_each_slot(module, [&](const ScriptObject& owner, size_t i, const std::string& name) {
    if (owner->getSlot(i).isTensor() && !owner->type()->is_parameter(i)) {
      buffers.emplace_back(name, owner->getSlot(i).toTensor());
    }
  });
}

std::map<std::string, std::string> changed_numbers(const torch::jit::Module& module) {
  std::map<std::string, std::string> numbers;
  for_each_slot(module, [&](const ScriptObject& owner, size_t i, const std::string& name) {
    if (is_number(owner->getSlot(i)) && ChangedNumbers()->contains({WeakObject(owner), i})) {
      numbers[name] = number_text(owner->getSlot(i));
    }
  });
  return numbers;
}

void set_numbers(const torch::jit::Module& module,
                 const std::map<std::string, std::string>& numbers) {
  for_each_slot(module, [&](const ScriptObject& owner, size_t i, const std::string& name) {
    if (numbers.contains(name)) {
      set_number(owner, i, numbers.at(name));
    }
  });
}

void ScriptedAttributes::remember(const torch::jit::Module& module, const std::string& key) {
  for_each_slot(module, [&](const ScriptObject& owner, size_t i, const std::string& name) {
    // A loss function may well call train() or eval().
    if (owner->type()->getAttributeName(i) != "training") {
      const c10::IValue& value = owner->getSlot(i);
      slots_[key + name] = {.owner = owner, .index = i, .value = value, .length = length_of(value)};
    }
  });
}

std::optional<std::string> ScriptedAttributes::rebind(Bindings& bindings) {
  const Unobserved unobserved;
  std::optional<std::string> changed;
  // All new contents are copied before any is written, since a script may swap two tensors.
  std::vector<std::pair<at::Tensor, at::Tensor>> writes;
  for (const auto& [key, slot] : slots_) {
    const c10::IValue now = slot.owner->getSlot(slot.index);
    if (unchanged(slot.value, now) && length_of(now) == slot.length) {
      continue;
    }
    if (slot.value.isTensor() && now.isTensor() && !slot.owner->type()->is_parameter(slot.index)) {
      writes.emplace_back(slot.value.toTensor(), now.toTensor().detach().clone());
      bindings.rebound.emplace_back(slot.value.toTensor(), now.toTensor());
      slot.owner->setSlot(slot.index, slot.value);
    } else if (is_number(slot.value) && is_number(now)) {
      bindings.notes[key] = number_text(now);
      slot.owner->setSlot(slot.index, slot.value);
    } else {
      changed = slot.owner->type()->getAttributeName(slot.index);
    }
  }
  for (const auto& [tensor, contents] : writes) {
    tensor.set_data(contents);
  }
  return changed;
}

void ScriptedAttributes::redo(const Bindings& bindings) {
  for (const auto& [key, number] : bindings.notes) {
    if (const auto slot = slots_.find(key); slot != slots_.end()) {
      set_number(slot->second.owner, slot->second.index, number);
    }
  }
}

}  // namespace samestep
