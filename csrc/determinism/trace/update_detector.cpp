#include "determinism/trace/update_detector.h"

#include <c10/core/GradMode.h>

#include <unordered_set>

#include "base/lists.h"
#include "base/op_watch.h"
#include "determinism/trace/recorder.h"

namespace samestep {
namespace {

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

struct Detector {
  SeenTensors parameters;
  SeenTensors buffers;
  /// The parameters under update; empty at other times.
  std::vector<at::Tensor> updating;
  /// The buffers at the start of that update.
  std::vector<at::Tensor> its_buffers;
  /// See take_last_tensors().
  std::vector<at::Tensor> last;
};

}  // namespace

void note_parameter(const at::Tensor& parameter) {
  if (parameter.requires_grad() && parameter.is_leaf()) {
    Locked<Detector>()->parameters.add(parameter);
  }
}

void note_buffer(const at::Tensor& buffer) {
  Locked<Detector>()->buffers.add(buffer);
}

std::vector<at::Tensor> take_last_tensors() {
  return std::exchange(Locked<Detector>()->last, {});
}

void finish_detected_update() {
  if (const Locked<Detector> own; !own->updating.empty()) {
    const std::vector<at::Tensor> weights = std::exchange(own->updating, {});
    const std::vector<at::Tensor> buffers = std::exchange(own->its_buffers, {});
    own->last = weights;
    append(own->last, buffers);
    recorder::end_update(weights, buffers, "", {});
  }
}

void detect_update(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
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
  // Only an in-place op can start an update. Its name ends in "_", and it writes
  // its first argument.
  if (!own->updating.empty() || !op.ends_with('_') || arguments.empty()) {
    return;
  }
  const auto is_trained = [&](const at::Tensor& written) {
    return std::ranges::any_of(own->parameters.living(), [&](const at::Tensor& weight) {
      return weight.has_storage() && weight.is_alias_of(written) && weight.grad().defined();
    });
  };
  if (std::ranges::any_of(tensors_in(arguments[0]), is_trained)) {
    // A model that only `last` has kept alive is not part of this update.
    own->last.clear();
    std::vector<at::Tensor> weights = own->parameters.living();
    own->its_buffers = own->buffers.living();
    recorder::begin_update(weights, transformed(weights, &at::Tensor::grad));
    own->updating = std::move(weights);
  }
}

}  // namespace samestep
