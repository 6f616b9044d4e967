// Lets an object see the ops that its thread runs, and tells which of its arguments an op writes.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include "base/lifetime.h"

namespace samestep {

/// While it lives, `owner.before_op(call)` is called for each op of this thread. So is
/// `owner.after_op(call)`, if there is such a member. It cannot see into fused kernels, such as
/// those of torch.compile.
///
/// Watches for one type of owner must be destroyed in the reverse sequence of their construction.
/// While several live on a thread, only the newest owner is called, once for each of the watches.
template <typename Owner>
class OpWatch : NotCopyable {
 public:
  explicit OpWatch(Owner& owner) : outer_(std::exchange(active_, &owner)) {
    constexpr bool kSeesResults = requires { &Owner::after_op; };
    at::RecordFunctionCallback callback(before, kSeesResults ? after : nullptr);
    callback.needsInputs(true).needsOutputs(kSeesResults).scopes({at::RecordScope::FUNCTION});
    handle_ = at::addThreadLocalCallback(callback);
  }

  ~OpWatch() {
    at::removeCallback(handle_);
    active_ = outer_;
  }

 private:
  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
    if (active_ != nullptr) {
      active_->before_op(call);
    }
    return nullptr;
  }

  static void after(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if constexpr (requires { &Owner::after_op; }) {
      if (active_ != nullptr) {
        active_->after_op(call);
      }
    }
  }

  /// torch takes only a plain function as a callback, which finds the owner here. It is null on
  /// autograd's threads, which inherit the callback.
  static inline thread_local Owner* active_ = nullptr;
  Owner* outer_;
  at::CallbackHandle handle_;
};

/// The tensors in an op's argument or result, which may be a list. Those that are undefined or have
/// no storage, such as sparse ones, are left out.
inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  if (value.isTensorList()) {
    tensors = value.toTensorVector();
  } else if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  }
  std::erase_if(tensors, [](const at::Tensor& t) { return !t.defined() || !t.has_storage(); });
  return tensors;
}

/// The argument whose elements the op writes, or null. An in-place op's name ends in "_", and it
/// writes its first argument. An op with `out` writes its last.
inline const c10::IValue* written_argument(const at::RecordFunction& call) {
  const std::string_view op = call.name();
  // These two look like in-place ops, but change no element.
  if (call.inputs().empty() || op == "aten::detach_" || op == "aten::requires_grad_") {
    return nullptr;
  }
  if (op.ends_with('_')) {
    return &call.inputs().front();
  }
  const auto inputs = call.inputs();
  const c10::IValue& last = inputs.back();
  const bool tensors = last.isTensor() || last.isTensorList();
  return tensors && std::string_view(call.overload_name()).ends_with("out") ? &last : nullptr;
}

}  // namespace samestep
