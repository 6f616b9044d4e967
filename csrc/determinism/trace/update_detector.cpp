#include "determinism/trace/update_detector.h"

#include <c10/core/GradMode.h>

#include <mutex>
#include <unordered_set>

#include "base/lifetime.h"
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
  std::recursive_mutex mutex;
  SeenTensors parameters;
  SeenTensors buffers;
  /// The parameters under update; empty at other times.
  std::vector<at::Tensor> updating;
  /// The buffers at the start of that update.
  std::vector<at::Tensor> its_buffers;
  /// See take_last_tensors().
  std::vector<at::Tensor> last;
};

constexpr auto& detector = immortal<Detector>;

/// Calls `visit` on the value if it is a tensor, or on each item if it is a list of tensors.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isTensorList()) {
    std::ranges::for_each(value.toTensorVector(), visit);
  }
}

}  // namespace

void note_parameter(const at::Tensor& parameter) {
  if (parameter.requires_grad() && parameter.is_leaf()) {
    const std::scoped_lock lock(detector().mutex);
    detector().parameters.add(parameter);
  }
}

void note_buffer(const at::Tensor& buffer) {
  const std::scoped_lock lock(detector().mutex);
  detector().buffers.add(buffer);
}

std::vector<at::Tensor> take_last_tensors() {
  const std::scoped_lock lock(detector().mutex);
  return std::exchange(detector().last, {});
}

void finish_detected_update() {
  const std::scoped_lock lock(detector().mutex);
  if (Detector& own = detector(); !own.updating.empty()) {
    const std::vector<at::Tensor> weights = std::exchange(own.updating, {});
    const std::vector<at::Tensor> buffers = std::exchange(own.its_buffers, {});
    own.last = weights;
    own.last.insert(own.last.end(), buffers.begin(), buffers.end());
    recorder::end_update(weights, buffers, "", {});
  }
}

void detect_update(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
  if (c10::GradMode::is_enabled()) {
    finish_detected_update();
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, note_parameter);
    }
    // These two take the running mean and variance after the input, the weight and the bias.
    if (op == "aten::batch_norm" || op == "aten::instance_norm") {
      for_each_tensor(arguments.at(3), note_buffer);
      for_each_tensor(arguments.at(4), note_buffer);
    }
    return;
  }
  Detector& own = detector();
  const std::scoped_lock lock(own.mutex);
  // Only an in-place op can start an update. Its name ends in "_", and it writes
  // its first argument.
  if (!own.updating.empty() || !op.ends_with('_') || arguments.empty()) {
    return;
  }
  std::vector<at::Tensor> weights = own.parameters.living();
  bool found = false;
  for_each_tensor(arguments[0], [&](const at::Tensor& written) {
    found = found || std::ranges::any_of(weights, [&](const at::Tensor& weight) {
              return weight.has_storage() && written.has_storage() && weight.is_alias_of(written) &&
                     weight.grad().defined();
            });
  });
  if (found) {
    // A model that only `last` has kept alive is not part of this update.
    weights.clear();
    own.last.clear();
    weights = own.parameters.living();
    own.its_buffers = own.buffers.living();
    std::vector<at::Tensor> gradients(weights.size());
    std::ranges::transform(weights, gradients.begin(), &at::Tensor::grad);
    recorder::begin_update(weights, gradients);
    own.updating = std::move(weights);
  }
}

}  // namespace samestep
