// Helpers for objects that must be destroyed exactly once, or never.
#pragma once

#include <mutex>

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

/// Gives one thread at a time the process's immortal `Value`, for as long as this object lives. A
/// thread may hold several at once. For one call, write `Locked<Names>()->push_back(name)`.
template <typename Value>
class Locked {
 public:
  Value& operator*() const { return immortal<Value>(); }
  Value* operator->() const { return &immortal<Value>(); }

 private:
  /// A type of its own gives each `Value` a mutex of its own.
  struct Mutex : std::recursive_mutex {};
  std::scoped_lock<Mutex> lock_{immortal<Mutex>()};
};

}  // namespace samestep
