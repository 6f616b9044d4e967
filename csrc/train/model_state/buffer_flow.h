// Follows where the values of a few buffers flow during one micro-batch. That tells a buffer which
// is added to, such as a count or a queue, from a cache that is overwritten.
#pragma once

#include <unordered_map>

#include "base/op_watch.h"

namespace samestep {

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
  explicit BufferFlow(const std::vector<at::Tensor>& buffers);
  /// For the OpWatch.
  void before_op(const at::RecordFunction& call);
  void after_op(const at::RecordFunction& call);

  void note_loss(const at::Tensor& loss) { loss_marks_ |= marks_of(loss); }
  /// The fate of the buffer with this number, whose value is now in `now`.
  BufferFate fate(size_t number, const at::Tensor& now) const;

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

  Memory& memory_of(const at::Tensor& tensor);
  uint64_t marks_of(const c10::IValue& value) const;
  void write(const at::Tensor& target, uint64_t marks, bool replaces);

  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  std::vector<const c10::StorageImpl*> buffers_;
  uint64_t loss_marks_ = 0;
  /// For each op that is running, the marks that its results get.
  std::vector<uint64_t> pending_;
  OpWatch<BufferFlow> watch_{*this};
};

}  // namespace samestep
