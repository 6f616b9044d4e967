// Saves and restores the values of the caller's Saveable objects.
#pragma once

#include "base/lifetime.h"
#include "train/checkpoint/fields.h"

namespace samestep {

/// The key of the entry of an object that has nothing but such values.
inline constexpr const char* kOwnValues = "own";

/// Adds the object's values as the entries own/NAME/KEY.
void add_own_values(Entries& entries, const std::string& name, const Saveable& object);

/// Loads such values. Unless keep() has been called, it gives every object its old ones back when
/// it is destroyed.
class OwnLoads : NotCopyable {
 public:
  OwnLoads() = default;
  ~OwnLoads();

  /// Throws std::invalid_argument if nothing of the kind was saved under `name`, or if the object
  /// refuses it.
  void load(const Entries& entries, const std::string& name, Saveable& object);
  void keep() { before_.clear(); }

 private:
  std::vector<std::pair<Saveable*, Values>> before_;
};

}  // namespace samestep
