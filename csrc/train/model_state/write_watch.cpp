#include "train/model_state/write_watch.h"

#include "base/unobserved.h"

namespace samestep {
namespace {

/// torch takes only a plain function as a callback, which finds this thread's watch here.
thread_local const WriteWatch::Callback* active_watch = nullptr;

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& call) {
  const auto arguments = call.inputs();
  if (active_watch == nullptr || arguments.empty()) {
    return nullptr;
  }
  // An in-place op's name ends in "_", and it writes its first argument. `out` is the last.
  const std::string_view name = call.name();
  const bool in_place = name.ends_with('_');
  const c10::IValue& written = in_place ? arguments.front() : arguments.back();
  // detach_ and requires_grad_ look like in-place ops, but change no element.
  if (!(written.isTensor() || written.isTensorList()) || name == "aten::detach_" ||
      name == "aten::requires_grad_" ||
      !(in_place || std::string_view(call.overload_name()).ends_with("out"))) {
    return nullptr;
  }
  const Unobserved unobserved;
  if (written.isTensor()) {
    (*active_watch)(written.toTensor());
  } else {
    std::ranges::for_each(written.toTensorVector(), *active_watch);
  }
  return nullptr;
}

}  // namespace

WriteWatch::WriteWatch(Callback before_write)
    : before_write_(std::move(before_write)),
      outer_(std::exchange(active_watch, &before_write_)),
      handle_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(before_op).needsInputs(true).scopes(
              {at::RecordScope::FUNCTION}))) {}

WriteWatch::~WriteWatch() {
  at::removeCallback(handle_);
  active_watch = outer_;
}

}  // namespace samestep
