// Saves and restores the values of the caller's Saveable objects.
#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/util/Logging.h>

#include <ranges>

#include "base/error.h"
#include "base/error_text.h"
#include "base/lifetime.h"
#include "train/checkpoint/fields.h"
#include "train/checkpoint/fit.h"

namespace samestep {

/// The key of the entry of an object that has nothing but such values.
inline constexpr const char* kOwnValues = "own";

/// Adds the object's values as the entries own/NAME/KEY.
inline void add_own_values(Entries& entries, const std::string& name, const Saveable& object) {
  // This entry tells an object without values from one that was no Saveable.
  entries.texts["own/" + name] = "{}";
  for (const auto& [key, value] : object.state_dict()) {
    check_name("save_checkpoint", key);
    put_value(entries, text("own/{}/{}", name, key), value);
  }
}

/// Loads such values. Unless keep() has been called, it gives every object its old ones back when
/// it is destroyed.
class OwnLoads : NotCopyable {
 public:
  OwnLoads() = default;
  ~OwnLoads() {
    const at::NoGradGuard no_grad;
    for (const auto& [object, state] : std::views::reverse(before_)) {
      try {
        object->load_state_dict(state);
      } catch (const std::exception& error) {
        // The error that has ended the load is already on its way.
        LOG(WARNING) << "samestep: an object refused its own earlier state: " << error_text(error);
      }
    }
  }

  /// Throws std::invalid_argument if nothing of the kind was saved under `name`, or if the object
  /// refuses it.
  void load(const Entries& entries, const std::string& name, Saveable& object) {
    // A checkpoint may hold the counters of LibTorch's own scheduler on a plateau, as its fields.
    const std::string fields = "objects/" + name + "/";
    const bool has_counters = entries.texts.contains(fields + "num_bad_epochs");
    require(
        has_counters || entries.texts.contains("own/" + name),
        "load_checkpoint: {} is a Saveable here, and was none when it was saved. Pass the objects "
        "under the names that they were saved with.",
        name);
    const at::NoGradGuard no_grad;
    Values saved = values_below(entries, "own/" + name + "/");
    saved.merge(has_counters ? values_below(entries, fields) : Values());
    Values present = object.state_dict();
    for (auto& [key, value] : present) {
      if (auto* tensor = std::get_if<at::Tensor>(&value); tensor != nullptr && tensor->defined()) {
        // The object may load in place, which would change the tensor that it has just given out.
        *tensor = tensor->clone();
        if (auto* theirs =
                saved.contains(key) ? std::get_if<at::Tensor>(&saved.at(key)) : nullptr) {
          *theirs = theirs->to(tensor->device());
        }
      }
    }
    before_.emplace_back(&object, std::move(present));
    try {
      object.load_state_dict(saved);
    } catch (const std::exception& error) {
      fail(
          "load_checkpoint: the saved {} does not fit: {}. Pass the objects that it was saved "
          "with, "
          "built the same way, under the same names.",
          name, error_text(error));
    }
  }

  void keep() { before_.clear(); }

 private:
  std::vector<std::pair<Saveable*, Values>> before_;
};

}  // namespace samestep
