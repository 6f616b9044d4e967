// Generators, the guard and traces, for the Python package. Records cross as JSON.
#include <ATen/CPUGeneratorImpl.h>
#include <samestep/determinism/trace_diff.h>

#include <cstring>
#include <sstream>

#include "determinism/alerts.h"
#include "determinism/digests.h"
#include "determinism/generators.h"
#include "determinism/gpu_setup.h"
#include "determinism/launcher.h"
#include "determinism/op_observer.h"
#include "determinism/recorder.h"
#include "determinism/settings.h"
#include "determinism/threads.h"
#include "ops/translate.h"
#include "order/key.h"

namespace samestep::ops {
namespace {

using Strings = std::vector<std::string>;
using Tensors = std::vector<at::Tensor>;

/// Fills NumPy's twister with the 312 words after torch's and, if asked, keys torch's too.
void key_twisters(int64_t key, const at::Tensor& numpy_state, bool torch_too) {
  TORCH_CHECK(numpy_state.is_cpu() && numpy_state.is_contiguous() &&
              numpy_state.nbytes() == 312 * 8);
  for (uint64_t i = 0; i < 312; ++i) {
    const uint64_t pair = word(static_cast<uint64_t>(key), 312 + i);
    std::memcpy(static_cast<char*>(numpy_state.data_ptr()) + (8 * i), &pair, sizeof pair);
  }
  if (torch_too) {
    key_generator(at::detail::getDefaultCPUGenerator(), static_cast<uint64_t>(key));
  }
}

void key_generators(const std::string& device, int64_t key) {
  for (const at::Generator& generator : default_generators(at::Device(device))) {
    key_generator(generator, static_cast<uint64_t>(key));
  }
}

int64_t own_threads(int64_t count) {
  return set_own_threads(static_cast<int>(count));
}

int64_t digest_all(const Tensors& tensors, const std::string& rest) {
  uint64_t hash = hash_text(rest);
  for (const at::Tensor& tensor : tensors) {
    hash = absorb(hash, digest_any(tensor));
  }
  return static_cast<int64_t>(hash);
}

/// rank, ranks, local rank and local ranks; empty without a launcher.
std::vector<int64_t> launch() {
  const auto found = find_launch();
  return found ? std::vector{found->rank, found->ranks, found->local_rank, found->local_ranks}
               : std::vector<int64_t>();
}

std::tuple<std::string, int64_t> rendezvous() {
  const Rendezvous address = find_rendezvous(find_launch().value_or(Launch{}));
  return {address.host, address.port};
}

std::string current_settings() {
  return settings().json();
}

Strings json_of(const std::vector<Finding>& findings) {
  Strings out;
  for (const Finding& finding : findings) {
    Record record;
    record.add("op", finding.op).add("reason", finding.reason).add("count", finding.count);
    out.push_back(record.add("advice", finding.advice).json());
  }
  return out;
}

Strings gpu_findings(std::optional<std::string> workspace, bool cuda_started,
                     bool early_nccl_group) {
  return json_of(check_gpu_setup({.cublas_workspace = std::move(workspace),
                                  .cuda_started = cuda_started,
                                  .early_nccl_group = early_nccl_group}));
}

c10::Dict<std::string, std::string> documented_alerts() {
  c10::Dict<std::string, std::string> table;
  for (const Alert& alert : alerts()) {
    table.insert(std::string(alert.op), std::string(alert.documented));
  }
  return table;
}

struct GuardHandle : torch::CustomClassHolder {
  void start(bool warn, std::optional<int64_t> threads, Strings allow, bool audit) {
    guard.emplace(GuardOptions{.mode = warn ? GuardMode::Warn : GuardMode::Error,
                               .threads = threads,
                               .allow = std::move(allow),
                               .audit = audit});
  }
  void stop() { guard.reset(); }

  /// The findings, and their table.
  std::tuple<Strings, std::string> report() {
    std::ostringstream table;
    if (!guard) {
      return {};
    }
    table << *guard;
    return {json_of(guard->findings()), table.str()};
  }

  std::optional<DeterministicGuard> guard;
};

struct TraceHandle : torch::CustomClassHolder {
  /// Without a folder, it is the trace that `samestep check` asks for.
  void open(const std::optional<std::string>& folder, bool ops, int64_t rank, int64_t ranks) {
    const auto options = folder ? TraceFileOptions{.folder = *folder,
                                                   .rank = rank,
                                                   .ranks = ranks,
                                                   .ops_from = ops ? 0 : kNever}
                                : recorder::requested(rank, ranks);
    if (options) {
      file = recorder::open(*options, /*detect_steps=*/false);
    }
  }
  void close() { recorder::close(std::exchange(file, nullptr)); }

  std::shared_ptr<TraceFile> file;
};

void trace_batch(int64_t digest, const std::vector<int64_t>& place) {
  recorder::batch(
      static_cast<uint64_t>(digest),
      place.empty() ? std::nullopt : std::optional(Place{.epoch = place[0], .position = place[1]}));
}

void trace_value(const std::string& name, int64_t digest) {
  recorder::value(name, static_cast<uint64_t>(digest));
}

void trace_generators(const std::string& others) {
  recorder::note_generators(Record::parse(others));
}

void begin_update(const Tensors& weights, const c10::List<std::optional<at::Tensor>>& gradients) {
  Tensors all;
  for (const std::optional<at::Tensor> gradient : gradients) {
    all.push_back(gradient.value_or(at::Tensor()));
  }
  recorder::begin_update(weights, all);
}

void end_update(const Tensors& weights, const std::string& others) {
  recorder::end_update(weights, Record::parse(others));
}

/// The verdict, and its advice.
std::tuple<std::string, Strings> compare(const std::string& a, const std::string& b, bool rerun) {
  const Verdict verdict = compare_traces(a, b, rerun);
  Record record;
  record.add("status", static_cast<int64_t>(verdict.outcome)).add("cause", verdict.cause);
  record.add("summary", verdict.summary).add("step", verdict.step).add("rank", verdict.rank);
  record.add("steps_compared", verdict.steps_compared)
      .add("op", verdict.op)
      .add("shapes", verdict.shapes);
  record.add("phase", verdict.phase).add("source", verdict.source);
  return {record.json(), verdict.advice};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, library) {
  library.class_<GuardHandle>("_Guard")
      .def(torch::init<>())
      .def("start", Translated<&GuardHandle::start>::call)
      .def("stop", &GuardHandle::stop)
      .def("report", &GuardHandle::report);
  library.class_<TraceHandle>("_Trace")
      .def(torch::init<>())
      .def("open", Translated<&TraceHandle::open>::call)
      .def("close", &TraceHandle::close);
  define<key_twisters>(library, "_key_twisters");
  define<key_generators>(library, "_key_generators");
  define<own_threads>(library, "_set_own_threads");
  define<digest_all>(library, "_digest_all");
  define<launch>(library, "_launch");
  define<rendezvous>(library, "_rendezvous");
  define<current_settings>(library, "_settings");
  define<gpu_findings>(library, "_gpu_findings");
  define<documented_alerts>(library, "_alerts");
  define<note_nccl_group>(library, "_note_nccl_group");
  define<trace_batch>(library, "_trace_batch");
  define<trace_value>(library, "_trace_value");
  define<trace_generators>(library, "_trace_generators");
  define<begin_update>(library, "_begin_update");
  define<end_update>(library, "_end_update");
  define<compare>(library, "_compare_traces");
}

}  // namespace samestep::ops

/// Ops cannot carry a function, so the package passes its locator through ctypes.
extern "C" SAMESTEP_API void samestep_set_locator(samestep::Locator locator) {
  samestep::set_locator(locator);
}
