#include "train/model_state/buffer_flow.h"

#include <set>

namespace samestep {
namespace {

/// torch takes only a plain function as a callback, which finds this thread's flow here.
thread_local BufferFlow* active_flow = nullptr;

struct InputMarks final : at::ObserverContext {
  explicit InputMarks(uint64_t own) : marks(own) {}
  uint64_t marks;
};

constexpr size_t kHalf = 32;

/// Buffers beyond the 32nd share their bits with earlier ones.
uint64_t bit_of(size_t number) {
  return uint64_t{1} << (number % kHalf);
}

/// The tensors in an op's argument or result that have memory of their own.
std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  if (value.isTensorList()) {
    tensors = value.toTensorVector();
  } else if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  }
  std::erase_if(tensors, [](const at::Tensor& t) { return !t.defined() || !t.has_storage(); });
  return tensors;
}

/// How many of an op's first arguments give it values. The others give only a shape or a dtype.
size_t valued_arguments(std::string_view op, size_t all) {
  if (op.ends_with("_like") || op.starts_with("aten::new_")) {
    return 0;
  }
  return op == "aten::to" || op.ends_with("_as") || op.ends_with("_as_") ? 1 : all;
}

bool keeps_statistics(std::string_view op) {
  const auto has = [&](std::string_view word) { return op.find(word) != std::string_view::npos; };
  return has("batch_norm") || has("instance_norm") || has("fused_moving_avg_obs");
}

bool multiplies(std::string_view op) {
  op.remove_suffix(op.ends_with('_') ? 1 : 0);
  return op == "aten::mul" || op.ends_with("foreach_mul") || op.ends_with("lerp");
}

}  // namespace

BufferFlow::BufferFlow(const std::vector<at::Tensor>& buffers)
    : outer_(std::exchange(active_flow, this)),
      handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(before_op, after_op)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}))) {
  for (const at::Tensor& buffer : buffers) {
    Memory& memory = memory_of(buffer);
    memory.marks |= bit_of(buffers_.size());
    memory.fate = BufferFate{.builds_on_itself = false};
    buffers_.push_back(buffer.storage().unsafeGetStorageImpl());
  }
}

BufferFlow::~BufferFlow() {
  at::removeCallback(handle_);
  active_flow = outer_;
}

BufferFlow::Memory& BufferFlow::memory_of(const at::Tensor& tensor) {
  return memories_
      .try_emplace(tensor.storage().unsafeGetStorageImpl(),
                   Memory{.storage = tensor.storage().getWeakStorageImpl()})
      .first->second;
}

uint64_t BufferFlow::marks_of(const c10::IValue& value) const {
  uint64_t marks = 0;
  for (const at::Tensor& tensor : tensors_in(value)) {
    const auto found = memories_.find(tensor.storage().unsafeGetStorageImpl());
    marks |= found == memories_.end() ? 0 : found->second.marks;
  }
  return marks;
}

void BufferFlow::write(const at::Tensor& target, uint64_t marks, bool replaces) {
  if (marks == 0 && !memories_.contains(target.storage().unsafeGetStorageImpl())) {
    return;
  }
  Memory& memory = memory_of(target);
  const bool whole = replaces && target.nbytes() >= target.storage().nbytes();
  memory.marks = whole ? marks : memory.marks | marks;
  memory.written = true;
  if (memory.fate) {
    uint64_t own = 0;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      own |= buffers_[i] == target.storage().unsafeGetStorageImpl() ? bit_of(i) : 0;
    }
    BufferFate& fate = *memory.fate;
    fate.builds_on_itself = (marks & own) != 0 || (fate.builds_on_itself && !whole);
    // Once the whole has been overwritten, it no longer matters which parts follow.
    fate.part = replaces && (memory.marks & own) != 0 && !whole ? target.storage_offset() : -1;
  }
}

std::unique_ptr<at::ObserverContext> BufferFlow::before_op(const at::RecordFunction& call) {
  static const std::set<std::string_view> replacing{
      "aten::copy_",          "aten::fill_",         "aten::zero_",      "aten::normal_",
      "aten::uniform_",       "aten::random_",       "aten::bernoulli_", "aten::set_",
      "aten::_foreach_copy_", "aten::_foreach_zero_"};
  const auto arguments = call.inputs();
  const std::string_view op = call.name();
  if (active_flow == nullptr || arguments.empty() || op == "aten::detach_" ||
      op == "aten::requires_grad_" || op == "aten::resize_") {
    return nullptr;
  }
  BufferFlow& flow = *active_flow;
  // An op in place writes its first argument, and one with `out` its last.
  const bool in_place = op.ends_with('_');
  const bool out = !in_place && std::string_view(call.overload_name()).ends_with("out");
  const bool replaces = out || replacing.contains(op);
  const size_t written = in_place ? 0 : arguments.size() - 1;
  uint64_t marks = 0;
  for (size_t i = 0; i < valued_arguments(op, arguments.size()); ++i) {
    marks |= replaces && i == written ? 0 : flow.marks_of(arguments[i]);
  }
  for (size_t i = 1; marks != 0 && keeps_statistics(op) && i < arguments.size(); ++i) {
    for (const at::Tensor& tensor : tensors_in(arguments[i])) {
      if (auto& fate = flow.memory_of(tensor).fate) {
        fate->statistics = true;
      }
    }
  }
  marks |= multiplies(op) ? marks << kHalf : 0;
  if (!in_place && !out) {
    return marks == 0 ? nullptr : std::make_unique<InputMarks>(marks);
  }
  for (const at::Tensor& target : tensors_in(arguments[written])) {
    flow.write(target, marks, replaces);
  }
  return nullptr;
}

void BufferFlow::after_op(const at::RecordFunction& call, at::ObserverContext* context) {
  const auto* inputs = dynamic_cast<const InputMarks*>(context);
  if (inputs == nullptr || active_flow == nullptr) {
    return;
  }
  for (const c10::IValue& output : call.outputs()) {
    for (const at::Tensor& tensor : tensors_in(output)) {
      active_flow->memory_of(tensor).marks |= inputs->marks;
    }
  }
}

BufferFate BufferFlow::fate(size_t number, const at::Tensor& now) const {
  const Memory& own = memories_.at(buffers_.at(number));
  BufferFate fate = own.fate.value_or(BufferFate());
  if (now.storage().unsafeGetStorageImpl() != buffers_[number]) {
    fate.builds_on_itself = (marks_of(now) & bit_of(number)) != 0;
  } else if (!own.written) {
    fate.builds_on_itself = true;
  }
  fate.decays = (marks_of(now) & (bit_of(number) << kHalf)) != 0;
  fate.reaches_loss = (loss_marks_ & bit_of(number)) != 0;
  return fate;
}

}  // namespace samestep
