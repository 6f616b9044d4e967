// Which op each stand-in replaces, and how it is called in that op's place.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace samestep {

/// The values of an op's arguments, in the sequence of its schema.
using Arguments = c10::ArrayRef<const c10::IValue>;

/// A deterministic replacement for an ATen op.
struct StandIn {
  /// It takes the arguments of the op's functional form, of which there are `arity`.
  c10::KernelFunction kernel;
  size_t arity = 0;
  /// Tells whether it can compute this call. It is null if it can compute all.
  bool (*serves)(Arguments arguments) = nullptr;

  bool can_compute(Arguments arguments) const { return serves == nullptr || serves(arguments); }
  /// Whether this overload takes the kernel's arguments, apart from any `out` tensors.
  bool fits(const c10::FunctionSchema& schema) const;
  /// Does the work of an overload that fits(), be it functional, in-place or one with `out`.
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;
};

/// The stand-in for an op such as "aten::histc", or null if it has none.
const StandIn* find_stand_in(std::string_view op);

}  // namespace samestep
