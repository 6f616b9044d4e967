// The public Trace of C++, and the trace that `samestep check` starts in a program without one.
#include <ATen/record_function.h>
#include <dlfcn.h>
#include <pthread.h>
#include <samestep/determinism/trace/trace.h>

#include <iostream>

#include "base/lifetime.h"
#include "base/tensor_digest.h"
#include "determinism/trace/recorder.h"

namespace samestep {
namespace {

/// Closes a trace from a destructor, which must not throw. An error is printed instead.
void close_quietly(const std::shared_ptr<TraceFile>& file) noexcept {
  try {
    recorder::close(file, /*whole=*/std::uncaught_exceptions() == 0, {});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
}

/// The trace that `samestep check` asks of a program that makes none itself.
struct RequestedTrace : NotCopyable {
  std::shared_ptr<TraceFile> file =
      recorder::open({}, false, guess_launch(), /*detect_steps=*/true);
  ~RequestedTrace() { close_quietly(file); }
};

/// Arranges for the requested trace to start at this thread's next op, since torch may not be ready
/// yet. The trace is thread-local so that it ends before torch's static objects are destroyed.
void await_first_op() {
  static thread_local at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  if (handle != at::INVALID_CALLBACK_HANDLE) {
    return;
  }
  handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& /*call*/) -> std::unique_ptr<at::ObserverContext> {
        if (handle != at::INVALID_CALLBACK_HANDLE) {
          at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
          static thread_local std::optional<RequestedTrace> trace;
          trace.emplace();
        }
        return nullptr;
      }));
}

// Runs when the library is loaded. A forked child may train too, so it gets a trace of its own. In
// a Python process the package does all this instead.
__attribute__((constructor)) void trace_if_requested() {
  if (env("SAMESTEP_TRACE") && dlsym(RTLD_DEFAULT, "Py_IsInitialized") == nullptr) {
    await_first_op();
    pthread_atfork(nullptr, nullptr, await_first_op);
  }
}

}  // namespace

Trace::Trace(const std::filesystem::path& folder, TraceLevel level)
    : file_(recorder::open(folder, level == TraceLevel::Op, find_launch().value_or(Launch{}),
                           /*detect_steps=*/true)) {}

Trace::~Trace() {
  close_quietly(file_);
}

// NOLINTBEGIN(readability-convert-member-functions-to-static): they need an open trace.
void Trace::record(std::string_view name, const at::TensorBase& value) {
  recorder::value(name, digest_any(at::Tensor(value)));
}

void Trace::record(std::string_view name, double value) {
  recorder::value(name, hash_bytes(&value, sizeof value));
}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace samestep
