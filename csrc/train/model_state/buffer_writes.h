// Looks after the buffers for which it is not enough to keep the first micro-batch's write. It adds
// up the changes of those that the caller has named, and finds any other that loses data.
//
// A buffer loses data if two things hold: micro-batches write different values to it, and each
// value follows from the one that it held. Digests of the values show the first. Once they have, a
// BufferFlow looks for the second in two more steps, since it is slow.
// A moving average that the loss does not use is a statistic, like those of batch normalization.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <fnmatch.h>

#include "base/tensor_digest.h"
#include "distributed/agreement.h"
#include "train/model_state/buffer_flow.h"
#include "train/model_state/model_state.h"
#include "train/reduce/tree_sum.h"

namespace samestep {

inline bool adds_up(Combine rule) {
  return rule == Combine::Sum || rule == Combine::Mean;
}

/// Changes are added in float64, or exactly.
inline at::Tensor widened(const at::Tensor& tensor) {
  if (tensor.is_complex()) {
    return tensor.to(at::kComplexDouble);
  }
  return tensor.to(tensor.is_floating_point() ? at::kDouble : at::kLong);
}

/// Collective. The sum of all ranks' nodes along the tree. `like` has a change's form.
inline at::Tensor total_change(const Group& group, Tree<at::Tensor>& own, const at::Tensor& like,
                               const std::vector<std::vector<int64_t>>& slots, int64_t count) {
  const auto values =
      transformed(own.nodes(), [](const auto& node) { return node.value.reshape(-1); });
  const at::Tensor rows = gather_rows(
      group, "backward", values.empty() ? like.new_empty({0, like.numel()}) : at::stack(values));
  std::map<int64_t, std::pair<SlotRange, at::Tensor>> nodes;
  for (const std::vector<int64_t>& of_one : slots) {
    Tree<bool> shape(count);
    for (const int64_t slot : of_one) {
      shape.add({.begin = slot, .end = slot + 1}, true, std::logical_or<>());
    }
    for (const auto& node : shape.nodes()) {
      const at::Tensor row = rows[std::ssize(nodes)];
      nodes[node.range.begin] = {node.range, row};
    }
  }
  NodeSum sum(count);
  for (const auto& [range, row] : nodes | std::views::values) {
    sum.add(range, row);
  }
  const at::Tensor total = sum.take_root();
  return total.defined() ? total.view(like.sizes()) : like.new_zeros(like.sizes());
}

/// The rule for each of these names, from patterns as in a shell and their rules' names. The first
/// pattern that fits decides. With `strict`, one that fits no name throws std::invalid_argument, as
/// an unknown rule always does.
inline std::vector<Combine> combine_rules(
    const std::vector<std::pair<std::string, std::string>>& patterns,
    const std::vector<std::string>& names, bool strict) {
  const std::map<std::string, Combine> known{
      {"first", Combine::First}, {"sum", Combine::Sum}, {"mean", Combine::Mean}};
  std::vector<Combine> rules(names.size(), Combine::Unnamed);
  for (const auto& [pattern, rule] : patterns) {
    require(known.contains(rule),
            R"(GradientReducer: combine has no rule "{}". Use "sum", "mean" or "first".)",
            printable(rule));
    bool used = false;
    for (size_t i = 0; i < names.size(); ++i) {
      // With the dot, "*.load" also fits a buffer of the outermost module.
      if (fnmatch(pattern.c_str(), names[i].c_str(), 0) == 0 ||
          fnmatch(pattern.c_str(), ("." + names[i]).c_str(), 0) == 0) {
        used = true;
        rules[i] = rules[i] == Combine::Unnamed ? known.at(rule) : rules[i];
      }
    }
    require(used || !strict,
            R"(GradientReducer: combine names "{}", and the model has no such buffer or )"
            R"(parameter. Use a name from named_buffers(), in which * stands for any text.)",
            printable(pattern));
  }
  return rules;
}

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

    void add(const Note& other) {
      varied = varied || other.varied || digest != other.digest;
      fate.builds_on_itself = fate.builds_on_itself || other.fate.builds_on_itself;
      fate.statistics = fate.statistics || other.fate.statistics;
      fate.decays = fate.decays || other.fate.decays;
      fate.reaches_loss = fate.reaches_loss || other.fate.reaches_loss;
      fate.part = std::max(fate.part, other.fate.part);
    }
  };

  /// By the buffer's number in the own model.
  using Notes = std::map<int64_t, Note>;

  /// `state` has begun the step. Only the buffers of the model `own` are judged, if there is one.
  void begin(StepState& state, std::optional<int64_t> own, int64_t slots) {
    state_ = &state;
    own_ = own;
    slots_ = slots;
    for (const auto& [address, cell] : state.cells()) {
      // A pattern such as "*" also fits flags, which keep the first write.
      if (adds_up(cell.rule) && cell.tensor.scalar_type() != at::kBool) {
        changes_.emplace(address, Tree<at::Tensor>(slots));
      }
      const auto past = address.first == own ? pasts_.find(address.second) : pasts_.end();
      if (past != pasts_.end() && past->second.steps > 0 && !past->second.harmless) {
        followed_.push_back(address.second);
      }
    }
  }

  void enter() {
    if (own_ && !followed_.empty()) {
      const auto tensor = [&](int64_t number) {
        return state_->cells().at({*own_, number}).tensor;
      };
      flow_.emplace(transformed(followed_, tensor));
    }
  }

  /// Tells that the micro-batch has put `value`, which has another form, in the place of `buffer`.
  void rebound(const at::Tensor& buffer, const at::Tensor& value) {
    rebound_[buffer.unsafeGetTensorImpl()] = value;
  }

  /// Takes the micro-batch's loss, or in a joint step a part of its encoding.
  void note_loss(const at::Tensor& loss) {
    if (flow_) {
      flow_->note_loss(loss);
    }
  }

  /// Call this before the state is reset. Without a slot, it is the end of a joint loss.
  void leave(std::optional<int64_t> slot) {
    for (auto& [address, tree] : changes_) {
      const StepState::Cell& cell = state_->cells().at(address);
      // The new value of a TorchScript module's buffer has been moved into the old tensor.
      const bool holds_it = cell.moved() || !rebound_.contains(cell.tensor.unsafeGetTensorImpl());
      require(holds_it && cell.tensor.sizes() == cell.initial.sizes(),
              R"(backward: combine adds up the changes of {}, so it must keep its )"
              R"(shape. Give it "first", or update it between steps.)",
              printable(cell.name));
      at::Tensor change = widened(cell.tensor) - widened(cell.initial);
      if (slot) {
        tree.add({.begin = *slot, .end = *slot + 1}, std::move(change), add_nodes);
      } else {
        joint_changes_[address] = change;
      }
    }
    if (slot) {
      note_writes();
    }
    discard();
  }

  /// Ends a micro-batch whose writes do not count.
  void discard() {
    flow_.reset();
    rebound_.clear();
  }

  /// What the other ranks must know.
  const Notes& report() const { return notes_; }
  /// Takes all ranks' reports, and returns a refusal if a buffer has lost data in three steps.
  std::optional<std::string> judge(const std::vector<Notes>& reports) {
    Notes all;
    for (const auto& [number, note] : reports | std::views::join) {
      all.try_emplace(number, note).first->second.add(note);
    }
    std::vector<std::string> lossy;
    for (const auto& [number, note] : all) {
      Past& past = pasts_[number];
      if (!note.varied || !own_) {
        continue;
      }
      // A queue is overwritten too, but in another part each time.
      const int64_t part = std::exchange(past.part, note.fate.part);
      const bool moves_on = part >= 0 && note.fate.part >= 0 && part != note.fate.part;
      const bool statistic = note.fate.statistics || (note.fate.decays && !note.fate.reaches_loss);
      const bool loses = (note.fate.builds_on_itself || moves_on) && !statistic;
      if (++past.steps >= 3 && loses) {
        lossy.push_back(printable(state_->cells().at({*own_, number}).name));
      }
      past.harmless = past.steps >= 3 && !loses;
    }
    if (lossy.empty()) {
      return std::nullopt;
    }
    return text(
        R"(backward: each micro-batch adds something else to the buffer {0}{1}, and a step keeps )"
        R"(only what its first has written, so the rest is lost. Give the reducer )"
        R"(combine={{"{0}": RULE}}, with "sum" for a count, "mean" for a moving average, or "first" )"
        R"(to accept the loss. No rule fits a queue or a maximum: update those between steps.)",
        lossy[0],
        lossy.size() > 1 ? text(" (and {} more, up to {})", lossy.size() - 1, lossy.back()) : "");
  }

  /// Collective. Call it after StepState::share(). `slots` has those of each rank's micro-batches.
  void combine(const Group& group, const std::vector<std::vector<int64_t>>& slots) {
    const int64_t count = std::ranges::distance(slots | std::views::join);
    for (auto& [address, tree] : changes_) {
      if (!state_->is_on_all_ranks(address.first)) {
        continue;
      }
      const StepState::Cell& cell = state_->cells().at(address);
      const at::Tensor initial = widened(cell.initial);
      at::Tensor change = total_change(group, tree, initial, slots, slots_);
      if (cell.rule == Combine::Mean && count > 0) {
        change = initial.scalar_type() == at::kLong ? change.div(count, "trunc") : change / count;
      }
      cell.home.copy_(initial + add_nodes(joint_changes_[address], change));
    }
  }

  void release() {
    discard();
    notes_.clear();
    followed_.clear();
    changes_.clear();
    joint_changes_.clear();
  }

 private:
  using Address = StepState::Address;

  /// What is known of a buffer that has been written.
  struct Past {
    /// The steps in which micro-batches wrote it differently, and BufferFate::part in the last.
    int64_t steps = 0;
    int64_t part = -1;
    bool harmless = false;
  };

  void note_writes() {
    std::vector<int64_t> numbers;
    // Each buffer's initial value, and then its present one.
    std::vector<at::Tensor> values;
    for (const auto& [address, cell] : state_->cells()) {
      if (address.first != own_ || cell.parameter || cell.rule != Combine::Unnamed) {
        continue;
      }
      const auto other = rebound_.find(cell.tensor.unsafeGetTensorImpl());
      const bool sign = cell.shows_a_write() || other != rebound_.end();
      if ((sign || pasts_.contains(address.second)) && !pasts_[address.second].harmless) {
        numbers.push_back(address.second);
        values.insert(values.end(),
                      {cell.initial, other == rebound_.end() ? cell.tensor : other->second});
      }
    }
    const std::vector<uint64_t> digests = digest_each(values);
    for (size_t i = 0; i < numbers.size(); ++i) {
      Note note{.digest = digests[(2 * i) + 1]};
      if (note.digest == digests[2 * i]) {
        continue;
      }
      const auto followed = std::ranges::find(followed_, numbers[i]);
      if (flow_ && followed != followed_.end()) {
        note.fate =
            flow_->fate(static_cast<size_t>(followed - followed_.begin()), values[(2 * i) + 1]);
      }
      notes_.try_emplace(numbers[i], note).first->second.add(note);
    }
  }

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
