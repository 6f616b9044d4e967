// Looks after the buffers for which it is not enough to keep the first micro-batch's write. It adds
// up the changes of those that the caller has named, and finds any other that loses data.
//
// A buffer loses data if two things hold: micro-batches write different values to it, and each
// value follows from the one that it held. Digests of the values show the first. Once they have, a
// BufferFlow looks for the second in two more steps, since it is slow.
// A moving average that the loss does not use is a statistic, like those of batch normalization.
#pragma once

#include "train/model_state/buffer_flow.h"
#include "train/model_state/model_state.h"
#include "train/reduce/tree_sum.h"

namespace samestep {

/// The rule for each of these names, from patterns as in a shell and their rules' names. The first
/// pattern that fits decides. With `strict`, one that fits no name throws std::invalid_argument, as
/// an unknown rule always does.
std::vector<Combine> combine_rules(const std::vector<std::pair<std::string, std::string>>& patterns,
                                   const std::vector<std::string>& names, bool strict);

/// A Reduction calls begin() and release() for each step, and enter() and leave() for each
/// micro-batch. It ends a step with report(), judge() and combine().
class BufferWrites {
 public:
  /// What a rank's micro-batches have done to one buffer in this step.
  struct Note {
    /// The digest of the first new value, and whether a later one was another.
    uint64_t digest = 0;
    bool varied = false;
    BufferFate fate = {.builds_on_itself = false};

    void add(const Note& other);
  };

  /// By the buffer's number in the own model.
  using Notes = std::map<int64_t, Note>;

  /// `state` has begun the step. Only the buffers of the model `own` are judged, if there is one.
  void begin(StepState& state, std::optional<int64_t> own, int64_t slots);
  void enter();
  /// Tells that the micro-batch has put `value`, which has another form, in the place of `buffer`.
  void rebound(const at::Tensor& buffer, const at::Tensor& value);
  /// Takes the micro-batch's loss, or in a joint step a part of its encoding.
  void note_loss(const at::Tensor& loss);
  /// Call this before the state is reset. Without a slot, it is the end of a joint loss.
  void leave(std::optional<int64_t> slot);
  /// Ends a micro-batch whose writes do not count.
  void discard();

  /// What the other ranks must know.
  const Notes& report() const { return notes_; }
  /// Takes all ranks' reports, and returns a refusal if a buffer has lost data in three steps.
  std::optional<std::string> judge(const std::vector<Notes>& reports);
  /// Collective. Call it after StepState::share(). `slots` has those of each rank's micro-batches.
  void combine(const Group& group, const std::vector<std::vector<int64_t>>& slots);
  void release();

 private:
  using Address = StepState::Address;

  /// What is known of a buffer that has been written.
  struct Past {
    /// The steps in which micro-batches wrote it differently, and BufferFate::part in the last.
    int64_t steps = 0;
    int64_t part = -1;
    bool harmless = false;
  };

  void note_writes();

  StepState* state_ = nullptr;
  std::optional<int64_t> own_;
  int64_t slots_ = 0;
  /// These three go by a buffer's number in the own model.
  std::map<int64_t, Past> pasts_;
  Notes notes_;
  /// The buffers that `flow_` follows in this step.
  std::vector<int64_t> followed_;
  std::optional<BufferFlow> flow_;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> rebound_;
  /// For each buffer with a sum or a mean, this rank's changes, and that of a joint loss.
  std::map<Address, Tree<at::Tensor>> changes_;
  std::map<Address, at::Tensor> joint_changes_;
};

}  // namespace samestep
