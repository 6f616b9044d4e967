// Notices trainable tensors that no reducer covers. Such a tensor gets only the gradient of this
// rank's micro-batches, so the ranks drift apart if an optimizer steps it. Having a gradient is no
// fault by itself: a teacher or an input may have one that nobody uses.
#pragma once

#include <ATen/ops/linalg_vector_norm.h>

#include "base/error.h"
#include "base/lists.h"
#include "base/tensor_digest.h"
#include "base/unobserved.h"
#include "train/reduce/arrivals.h"

namespace samestep {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// A tensor that has been an outsider, or that an optimizer holds. The weak pointers let tensors be
/// freed, yet keep their addresses from being used for others.
struct Suspect {
  WeakTensor tensor;
  /// The gradient that it got as an outsider, if it has been one.
  std::optional<WeakTensor> gradient = std::nullopt;
  /// Its norm at that time, and the steps that have begun since.
  at::Tensor fingerprint = {};
  uint64_t steps = 0;
};

struct Suspects {
  std::unordered_map<const c10::TensorImpl*, Suspect> all;

  Suspect& of(const at::Tensor& tensor) {
    const Suspect fresh{.tensor = WeakTensor(tensor.getIntrusivePtr())};
    return all.try_emplace(tensor.unsafeGetTensorImpl(), fresh).first->second;
  }

  /// Returns the suspects that still exist and are not covered, and forgets the others.
  std::vector<at::Tensor> uncovered(const std::function<bool(const at::Tensor&)>& covered) {
    std::vector<at::Tensor> tensors;
    std::erase_if(all, [&](const auto& entry) {
      const at::Tensor tensor(entry.second.tensor.lock());
      if (!tensor.defined() || covered(tensor)) {
        return true;
      }
      tensors.push_back(tensor);
      return false;
    });
    return tensors;
  }
};

inline std::string outsider_refusal(const at::Tensor& tensor) {
  return text(
      "samestep: a tensor ({}) is being trained with the gradient that it got in a reducer's "
      "backward, but it belongs to no reducer. It has only this rank's part of the gradient, so "
      "the ranks drift apart. Give it to the GradientReducer, in one list with the model, or "
      "accept this with the reducer's {}.",
      describe(tensor), kCheckOff);
}

inline at::Tensor fingerprint_of(const at::Tensor& tensor) {
  const Unobserved unobserved;
  return at::linalg_vector_norm(tensor, 1, std::nullopt, false,
                                tensor.is_complex() ? at::kComplexDouble : at::kDouble);
}

/// Follows one backward pass on several ranks, and remembers which outsiders got a gradient in it.
class OutsiderWatch {
 public:
  /// Call this before the pass. `in_graph` are the outsiders that its graph shows. `covered` tells
  /// the parameters of reducers.
  void begin(std::vector<at::Tensor> in_graph,
             const std::function<bool(const at::Tensor&)>& covered) {
    std::erase_if(in_graph, covered);
    // The graph does not show what a reentrant checkpoint uses, so optimizers' tensors are added.
    append(in_graph, Locked<Suspects>()->uncovered(covered));
    marks_ = transformed(in_graph,
                         [](const auto& tensor) { return std::pair(tensor, mark_of(tensor)); });
  }

  /// Call this after the pass. With `fingerprints`, changed_outsider() can judge them later.
  void end(bool fingerprints) {
    // The tensors are let go of after the lock, since that may have to wait for Python.
    const auto marks = std::exchange(marks_, {});
    const Locked<Suspects> suspects;
    for (const auto& [tensor, mark] : marks) {
      if (mark_of(tensor) != mark && tensor.grad().defined()) {
        Suspect& suspect = suspects->of(tensor);
        suspect.gradient.emplace(tensor.grad().getIntrusivePtr());
        if (fingerprints && !suspect.fingerprint.defined() && is_dense(tensor)) {
          suspect.fingerprint = fingerprint_of(tensor);
        }
      }
    }
  }

 private:
  std::vector<std::pair<at::Tensor, GradientMark>> marks_;
};

/// Call this when an optimizer is about to step these tensors. Returns a refusal if one still has
/// the gradient that it got as an outsider.
inline std::optional<std::string> stepped_outsider(const std::vector<at::Tensor>& tensors) {
  const Locked<Suspects> suspects;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_leaf() || !tensor.grad().defined()) {
      continue;
    }
    // Module.to() swaps a sharded parameter for a new one, which a weak pointer would prevent.
    if (tensor.key_set().has(c10::DispatchKey::Python) &&
        !suspects->all.contains(tensor.unsafeGetTensorImpl())) {
      continue;
    }
    const Suspect& suspect = suspects->of(tensor);
    if (suspect.gradient &&
        suspect.gradient->_unsafe_get_target() == tensor.grad().unsafeGetTensorImpl()) {
      return outsider_refusal(tensor);
    }
  }
  return std::nullopt;
}

/// The same for LibTorch's optimizers, which have no hooks. Call it before a step. It returns a
/// refusal if a tensor has changed since it got a gradient as an outsider.
inline std::optional<std::string> changed_outsider(
    const std::function<bool(const at::Tensor&)>& covered) {
  const Locked<Suspects> suspects;
  for (const at::Tensor& tensor : suspects->uncovered(covered)) {
    Suspect& suspect = suspects->of(tensor);
    // The tensor is read ever more rarely, so that a large one that never changes costs little.
    if (suspect.fingerprint.defined() && std::has_single_bit(++suspect.steps) &&
        digest(fingerprint_of(tensor)) != digest(suspect.fingerprint)) {
      return outsider_refusal(tensor);
    }
  }
  return std::nullopt;
}

}  // namespace samestep
