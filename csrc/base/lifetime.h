// Two lifetimes that several classes need.
#pragma once

namespace samestep {

/// A base for a class whose destructor undoes something, which a copy would undo a second time.
struct NotCopyable {
  NotCopyable() = default;
  NotCopyable(NotCopyable&&) = delete;
};

/// The process's one instance of `Value`. It is never destroyed, because torch may still run ops,
/// and so call into this library, while the process exits.
template <typename Value>
Value& immortal() {
  static auto* const instance = new Value();
  return *instance;
}

}  // namespace samestep
