// A step normally keeps only what its first micro-batch wrote to a buffer; see model_state.h. That
// is wrong for a buffer such as `count += tokens`. This file does two things about it.
//
// For a buffer that the reducer's `combine` option gives the rule "sum" or "mean", it adds up the
// changes of all micro-batches, along the same tree as the gradients.
//
// Among the buffers without a rule, it finds those that lose data. A buffer loses data if the
// micro-batches write different values to it, and each new value is computed from the old one.
// Digests of the values show the first. The second takes a BufferFlow, which watches every op and
// is slow. So that runs only for a buffer whose values have differed, and only until they have
// differed in three steps. The buffer is then refused, or taken to be harmless for good.
//
// Statistics are not refused. They are the buffers of batch normalization and its like, and any
// moving average that the loss does not use.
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

/// The tensor in the dtype in which changes are added: float64, complex128, or int64 for integers.
inline at::Tensor widened(const at::Tensor& tensor) {
  if (tensor.is_complex()) {
    return tensor.to(at::kComplexDouble);
  }
  return tensor.to(tensor.is_floating_point() ? at::kDouble : at::kLong);
}

/// Collective. The sum of all micro-batches' changes to one buffer, along the tree over `count`
/// slots. `own` has this rank's changes, `slots[r]` has the slots of rank r, and `like` has the
/// shape and the dtype of a change.
inline at::Tensor total_change(const Group& group, Tree<at::Tensor>& own, const at::Tensor& like,
                               const std::vector<std::vector<int64_t>>& slots, int64_t count) {
  const auto values =
      transformed(own.nodes(), [](const auto& node) { return node.value.reshape(-1); });
  const at::Tensor rows = gather_rows(
      group, "backward", values.empty() ? like.new_empty({0, like.numel()}) : at::stack(values));
  // The rows come rank by rank, without their ranges. Work those out by building each rank's tree
  // without values. The map then sorts the nodes by their first slot.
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

/// Returns the rule for each of `names`. `patterns` pairs a shell pattern with a rule, as in
/// {"*.load", "sum"}. The first pattern that fits a name decides, and a name that none fits gets
/// Combine::Unnamed. Throws std::invalid_argument for an unknown rule and, with `strict`, for a
/// pattern that fits no name.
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

/// Does both jobs for one reducer. A Reduction calls begin() and release() for each step, and
/// enter() and leave() for each micro-batch. It ends a step with report(), judge() and combine().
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

  /// By the buffer's number among the tensors of the reducer's own model.
  using Notes = std::map<int64_t, Note>;

  /// Starts a step, which `state` must have begun already. `own` is the id of the reducer's own
  /// model, whose buffers are checked for lost data. Without it, none are checked.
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

  /// Starts a micro-batch, and watches its ops if a buffer is under suspicion.
  void enter() {
    if (own_ && !followed_.empty()) {
      const auto tensor = [&](int64_t number) {
        return state_->cells().at({*own_, number}).tensor;
      };
      flow_.emplace(transformed(followed_, tensor));
    }
  }

  /// Records that the micro-batch has assigned `value` to the name of `buffer`, and that `value`
  /// has not been copied into that tensor, for example because its shape differs.
  void rebound(const at::Tensor& buffer, const at::Tensor& value) {
    rebound_[buffer.unsafeGetTensorImpl()] = value;
  }

  /// Takes the micro-batch's loss, or in a joint step a part of its encoding, to learn which
  /// buffers it depends on.
  void note_loss(const at::Tensor& loss) {
    if (flow_) {
      flow_->note_loss(loss);
    }
  }

  /// Ends a micro-batch, and records what it has written. Call this before StepState::reset()
  /// undoes that. The loss of a joint step belongs to no micro-batch, so it has no `slot`.
  void leave(std::optional<int64_t> slot) {
    for (auto& [address, tree] : changes_) {
      const StepState::Cell& cell = state_->cells().at(address);
      // The change is read from the buffer's tensor, so that must hold the new value. After
      // rebound() it does not, except in a TorchScript module, where the new value has been moved
      // into the old tensor.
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
  /// Takes all ranks' reports. Returns a refusal if a buffer loses data in this step, and this is
  /// at least the third step in which micro-batches have written different values to it.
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
      // A write to a queue does not use the old value, just like one to a cache. But it goes to
      // another part of the buffer in each step, so the older parts still matter.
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

  /// Collective. Sets each buffer that has the rule "sum" or "mean" to its initial value plus the
  /// sum or the mean of the changes. Call it after StepState::share(), whose result for those
  /// buffers it overwrites. `slots[r]` has the slots of rank r's micro-batches.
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
      // Every rank has computed the joint loss, if there is one, so its change is added once.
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
    /// The number of steps in which micro-batches wrote different values to it, and
    /// BufferFate::part in the last of them.
    int64_t steps = 0;
    int64_t part = -1;
    /// Whether it has been found to lose no data. It is then never looked at again.
    bool harmless = false;
  };

  /// Adds to `notes_` each buffer without a rule that the present micro-batch has changed.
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
      // A write through `.data` leaves no sign. So once a buffer has been seen written, it is
      // digested after every micro-batch, until it proves harmless.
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
  /// `pasts_`, `notes_` and `followed_` know a buffer by its number in the reducer's own model.
  /// Only `pasts_` lasts from step to step.
  std::map<int64_t, Past> pasts_;
  Notes notes_;
  /// The buffers that `flow_` follows in this step.
  std::vector<int64_t> followed_;
  std::optional<BufferFlow> flow_;
  /// What rebound() has been told in this micro-batch: the new value, by the buffer's tensor.
  std::unordered_map<const c10::TensorImpl*, at::Tensor> rebound_;
  /// For each buffer with a sum or a mean, this rank's changes, and that of a joint loss.
  std::map<Address, Tree<at::Tensor>> changes_;
  std::map<Address, at::Tensor> joint_changes_;
};

}  // namespace samestep
