// The public Trace of C++, and the trace that `samestep check` starts in a program without one.
#include <ATen/record_function.h>
#include <dlfcn.h>
#include <samestep/determinism/trace.h>

#include <iostream>

#include "base/lifetime.h"
#include "runtime/launch.h"
#include "runtime/tensor_digest.h"
#include "trace/recorder.h"

namespace samestep {
namespace {

/// Closes a trace from a destructor, which must not throw. An error is printed instead.
void close_quietly(const std::shared_ptr<TraceFile>& file) noexcept {
  try {
    recorder::close(file);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
}

/// The trace that `samestep check` asks of a program that makes none itself.
struct RequestedTrace : NotCopyable {
  std::shared_ptr<TraceFile> file;

  RequestedTrace() {
    const Launch launch = find_launch().value_or(Launch{});
    if (const auto options = recorder::requested(launch.rank, launch.ranks)) {
      file = recorder::open(*options, /*detect_steps=*/true);
    }
  }
  ~RequestedTrace() { close_quietly(file); }
};

// Runs when the library is loaded, and arranges for the requested trace to start at the first op,
// since torch may not be ready yet. The trace is thread-local so that it ends before torch's static
// objects are destroyed. In a Python process the package starts the trace instead.
__attribute__((constructor)) void await_first_op() {
  if (!env("SAMESTEP_TRACE") || dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr) {
    return;
  }
  static at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& /*call*/) -> std::unique_ptr<at::ObserverContext> {
        if (handle != at::INVALID_CALLBACK_HANDLE) {
          at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
          static thread_local const RequestedTrace trace;
        }
        return nullptr;
      }));
}

}  // namespace

Trace::Trace(const std::filesystem::path& folder, TraceLevel level) {
  const Launch launch = find_launch().value_or(Launch{});
  file_ = recorder::open({.folder = folder,
                          .rank = launch.rank,
                          .ranks = launch.ranks,
                          .ops_from = level == TraceLevel::Op ? 0 : kNever},
                         /*detect_steps=*/true);
}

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
