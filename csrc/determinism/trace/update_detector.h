// Finds the optimizer's steps for a C++ trace, which records the gradients before each and the
// weights after it. LibTorch's optimizers have no hooks, so optimizer.step() is recognized by what
// it does: with gradients off, it writes to a parameter that has a gradient. That begins an update.
// The update ends at the next thing that cannot be part of it: an op with gradients on, a batch, a
// recorded value, or the end of the trace.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include <unordered_set>

#include "base/lists.h"
#include "base/op_watch.h"
#include "determinism/trace/recorder.h"

namespace samestep {

/// Tensors in the sequence in which they were first seen. A weak pointer lets a model be freed, yet
/// keeps its address in `seen` from being reused for another tensor.
struct SeenTensors {
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> all;
  std::unordered_set<const c10::TensorImpl*> seen;

  void add(const at::Tensor& tensor) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      all.emplace_back(tensor.getIntrusivePtr());
    }
  }

  /// Returns the tensors that still exist, and forgets the others.
  std::vector<at::Tensor> living() {
    std::vector<at::Tensor> tensors;
    std::erase_if(all, [&](const auto& weak) {
      if (auto strong = weak.lock()) {
        tensors.emplace_back(std::move(strong));
        return false;
      }
      seen.erase(weak._unsafe_get_target());
      return true;
    });
    return tensors;
  }
};

/// What the functions below have learned. The process has one, which they reach as
/// Locked<Detector>.
struct Detector {
  SeenTensors parameters;
  SeenTensors buffers;
  /// During an update, all known parameters. It is empty at other times.
  std::vector<at::Tensor> updating;
  /// The buffers at the start of that update.
  std::vector<at::Tensor> its_buffers;
  /// See take_last_tensors().
  std::vector<at::Tensor> last;
};

/// Adds a parameter to those that the trace digests, even if no op on this rank uses it. Anything
/// but a leaf that requires a gradient is ignored.
inline void note_parameter(const at::Tensor& parameter) {
  if (parameter.requires_grad() && parameter.is_leaf()) {
    Locked<Detector>()->parameters.add(parameter);
  }
}

/// Adds a buffer to those that the trace digests. Batch norm's are found without this.
inline void note_buffer(const at::Tensor& buffer) {
  Locked<Detector>()->buffers.add(buffer);
}

/// Ends the update that is under way, if there is one, and with it the trace's step.
inline void finish_detected_update() {
  if (const Locked<Detector> own; !own->updating.empty()) {
    const std::vector<at::Tensor> weights = std::exchange(own->updating, {});
    const std::vector<at::Tensor> buffers = std::exchange(own->its_buffers, {});
    own->last = weights;
    append(own->last, buffers);
    recorder::end_update(weights, buffers, "", {});
  }
}

/// Call this before each outermost op outside the backward pass. It learns the parameters from the
/// arguments of ops with gradients on, and tells the recorder when an update begins or ends.
inline void detect_update(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
  if (c10::GradMode::is_enabled()) {
    finish_detected_update();
    for (const c10::IValue& argument : arguments) {
      std::ranges::for_each(tensors_in(argument), note_parameter);
    }
    // These two take the running mean and variance after the input, the weight and the bias.
    if (op == "aten::batch_norm" || op == "aten::instance_norm") {
      std::ranges::for_each(tensors_in(arguments.at(3)), note_buffer);
      std::ranges::for_each(tensors_in(arguments.at(4)), note_buffer);
    }
    return;
  }
  const Locked<Detector> own;
  // Only an in-place op can start an update. Its name ends in "_", and it writes its first
  // argument.
  if (!own->updating.empty() || !op.ends_with('_') || arguments.empty()) {
    return;
  }
  const auto is_trained = [&](const at::Tensor& written) {
    return std::ranges::any_of(own->parameters.living(), [&](const at::Tensor& weight) {
      return weight.has_storage() && weight.is_alias_of(written) && weight.grad().defined();
    });
  };
  if (std::ranges::any_of(tensors_in(arguments[0]), is_trained)) {
    // Let go of the last update's tensors first. If the program has dropped that model, it is freed
    // here, and so does not count among the living parameters.
    own->last.clear();
    std::vector<at::Tensor> weights = own->parameters.living();
    own->its_buffers = own->buffers.living();
    recorder::begin_update(weights, transformed(weights, &at::Tensor::grad));
    own->updating = std::move(weights);
  }
}

/// Returns the parameters and buffers of the last update, and forgets them. They are kept alive
/// until this call, so that a trace can digest their final values even if it is closed after the
/// model has been destroyed.
inline std::vector<at::Tensor> take_last_tensors() {
  return std::exchange(Locked<Detector>()->last, {});
}

}  // namespace samestep
