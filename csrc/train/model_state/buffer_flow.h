// Follows where the values of a few buffers flow during one micro-batch. That tells a buffer which
// is added to, such as a count or a queue, from a cache that is overwritten.
#pragma once

#include <set>
#include <unordered_map>

#include "base/op_watch.h"

namespace samestep {

/// The marks of "was multiplied" lie this many bits above those of "follows from".
inline constexpr size_t kHalf = 32;

/// Buffers beyond the 32nd share their bits with earlier ones.
inline uint64_t bit_of(size_t number) {
  return uint64_t{1} << (number % kHalf);
}

/// How many of an op's first arguments give it values. The others give only a shape or a dtype.
inline size_t valued_arguments(std::string_view op, size_t all) {
  if (op.ends_with("_like") || op.starts_with("aten::new_")) {
    return 0;
  }
  return op == "aten::to" || op.ends_with("_as") || op.ends_with("_as_") ? 1 : all;
}

inline bool keeps_statistics(std::string_view op) {
  const auto has = [&](std::string_view word) { return op.find(word) != std::string_view::npos; };
  return has("batch_norm") || has("instance_norm") || has("fused_moving_avg_obs");
}

inline bool multiplies(std::string_view op) {
  op.remove_suffix(op.ends_with('_') ? 1 : 0);
  return op == "aten::mul" || op.ends_with("foreach_mul") || op.ends_with("lerp");
}

/// What has become of one buffer.
struct BufferFate {
  /// Whether its new value follows from its old one. That is assumed if no op was seen to write it,
  /// as in compiled code.
  bool builds_on_itself = true;
  /// Whether one of torch's normalisations or quantization observers has taken it.
  bool statistics = false;
  /// Whether its old value was multiplied on its way into the new one, as in a moving average, and
  /// whether the loss follows from it.
  bool decays = false;
  bool reaches_loss = false;
  /// The offset of the last part of it that was overwritten, or -1.
  int64_t part = -1;
};

/// While it lives, it watches this thread's ops. A tensor that is computed from a buffer is marked
/// with that buffer, and passes the mark on.
class BufferFlow {
 public:
  explicit BufferFlow(const std::vector<at::Tensor>& buffers) {
    for (const at::Tensor& buffer : buffers) {
      Memory& memory = memory_of(buffer);
      memory.marks |= bit_of(buffers_.size());
      memory.fate = BufferFate{.builds_on_itself = false};
      buffers_.push_back(buffer.storage().unsafeGetStorageImpl());
    }
  }

  /// For the OpWatch.
  void before_op(const at::RecordFunction& call) {
    static const std::set<std::string_view> replacing{
        "aten::copy_",          "aten::fill_",         "aten::zero_",      "aten::normal_",
        "aten::uniform_",       "aten::random_",       "aten::bernoulli_", "aten::set_",
        "aten::_foreach_copy_", "aten::_foreach_zero_"};
    const auto arguments = call.inputs();
    const std::string_view op = call.name();
    // resize_() keeps the elements that it had, so it is taken for an op that returns its input.
    const c10::IValue* written = op == "aten::resize_" ? nullptr : written_argument(call);
    const bool replaces = !op.ends_with('_') || replacing.contains(op);
    uint64_t marks = 0;
    for (size_t i = 0; i < valued_arguments(op, arguments.size()); ++i) {
      marks |= replaces && &arguments[i] == written ? 0 : marks_of(arguments[i]);
    }
    for (size_t i = 1; marks != 0 && keeps_statistics(op) && i < arguments.size(); ++i) {
      for (const at::Tensor& tensor : tensors_in(arguments[i])) {
        if (auto& fate = memory_of(tensor).fate) {
          fate->statistics = true;
        }
      }
    }
    marks |= multiplies(op) ? marks << kHalf : 0;
    pending_.push_back(written == nullptr ? marks : 0);
    for (const at::Tensor& target : tensors_in(written == nullptr ? c10::IValue() : *written)) {
      write(target, marks, replaces);
    }
  }

  void after_op(const at::RecordFunction& call) {
    const uint64_t marks = pending_.back();
    pending_.pop_back();
    for (size_t i = 0; marks != 0 && i < call.outputs().size(); ++i) {
      for (const at::Tensor& tensor : tensors_in(call.outputs()[i])) {
        memory_of(tensor).marks |= marks;
      }
    }
  }

  void note_loss(const at::Tensor& loss) { loss_marks_ |= marks_of(loss); }
  /// The fate of the buffer with this number, whose value is now in `now`.
  BufferFate fate(size_t number, const at::Tensor& now) const {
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

 private:
  /// What is known of a tensor's memory. The weak pointer keeps its address from being used again.
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    /// A bit for each buffer that its values follow from, and in the high half one for each that
    /// was multiplied on the way.
    uint64_t marks = 0;
    /// For a buffer's own memory, what the ops that wrote it have done.
    std::optional<BufferFate> fate = std::nullopt;
    bool written = false;
  };

  Memory& memory_of(const at::Tensor& tensor) {
    const Memory fresh{.storage = tensor.storage().getWeakStorageImpl()};
    return memories_.try_emplace(tensor.storage().unsafeGetStorageImpl(), fresh).first->second;
  }

  uint64_t marks_of(const c10::IValue& value) const {
    uint64_t marks = 0;
    for (const at::Tensor& tensor : tensors_in(value)) {
      const auto found = memories_.find(tensor.storage().unsafeGetStorageImpl());
      marks |= found == memories_.end() ? 0 : found->second.marks;
    }
    return marks;
  }

  void write(const at::Tensor& target, uint64_t marks, bool replaces) {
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

  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  std::vector<const c10::StorageImpl*> buffers_;
  uint64_t loss_marks_ = 0;
  /// For each op that is running, the marks that its results get.
  std::vector<uint64_t> pending_;
  OpWatch<BufferFlow> watch_{*this};
};

}  // namespace samestep
