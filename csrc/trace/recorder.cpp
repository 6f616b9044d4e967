#include "trace/recorder.h"

#include <ATen/Context.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

#include "runtime/generators.h"
#include "runtime/launch.h"
#include "runtime/settings.h"
#include "runtime/tensor_digest.h"
#include "trace/op_observer.h"
#include "trace/update_detector.h"

namespace samestep::recorder {
namespace {

struct Recorder {
  std::mutex mutex;
  std::vector<std::shared_ptr<TraceFile>> files;
  std::atomic<bool> active = false;
  std::atomic<bool> wants_ops = false;
  bool detect_steps = false;
  std::string settings;
  Record generators;

  void add(const Record& line) const {
    const std::string json = line.json();
    for (const auto& file : files) {
      file->add(json);
    }
  }

  void refresh() {
    active = !files.empty();
    wants_ops = std::ranges::any_of(files, &TraceFile::wants_ops);
    observe_ops(wants_ops, active && detect_steps);
  }
};

Recorder& instance() {
  static Recorder* const recorder = [] {
    pthread_atfork(nullptr, nullptr, [] {
      instance().active = instance().wants_ops = false;
      instance().files.clear();
    });
    return new Recorder();
  }();
  return *recorder;
}

template <typename Describe>
std::string join(const std::vector<at::Tensor>& tensors, Describe describe_one) {
  std::string out;
  for (const at::Tensor& tensor : tensors) {
    out += (out.empty() ? "" : " ") + (tensor.defined() ? describe_one(tensor) : "none");
  }
  return out;
}

Record digests(std::string kind, const std::vector<at::Tensor>& tensors) {
  Record line;
  line.add("kind", std::move(kind));
  line.add("digests", join(tensors, [](const at::Tensor& t) { return hex(digest_any(t)); }));
  return line;
}

Record generator_digests(Record others) {
  for (const at::Generator& generator : default_generators(started_gpu().value_or(at::kCPU))) {
    others.add(generator.device().is_cpu() ? "torch" : "torch.cuda",
               hex(generator_digest(generator)));
  }
  return others;
}

void add(const Record& line) {
  finish_detected_update();
  const std::scoped_lock lock(instance().mutex);
  instance().add(line);
}

}  // namespace

std::shared_ptr<TraceFile> open(const TraceFileOptions& options, bool detect_steps) {
  auto file = std::make_shared<TraceFile>(options, settings());
  Recorder& all = instance();
  const std::scoped_lock lock(all.mutex);
  all.files.push_back(file);
  all.detect_steps = detect_steps;
  all.settings.clear();
  if (all.files.size() == 1) {
    all.generators = generator_digests({});
  }
  all.refresh();
  return file;
}

void close(const std::shared_ptr<TraceFile>& file) {
  if (!active()) {
    return;
  }
  finish_detected_update();
  Recorder& all = instance();
  const std::scoped_lock lock(all.mutex);
  if (std::erase(all.files, file) > 0) {
    all.refresh();
    file->end();
  }
}

std::optional<TraceFileOptions> requested(int64_t rank, int64_t ranks) {
  const auto folder = env("SAMESTEP_TRACE");
  if (!folder) {
    return std::nullopt;
  }
  const auto step = [](const char* name) {
    return parse_integer<int64_t>(env(name).value_or("")).value_or(kNever);
  };
  return TraceFileOptions{.folder = *folder,
                          .rank = rank,
                          .ranks = ranks,
                          .ops_from = step("SAMESTEP_TRACE_OPS_FROM"),
                          .stop_after = step("SAMESTEP_TRACE_STEPS")};
}

bool active() {
  return instance().active;
}

bool wants_ops() {
  return instance().wants_ops;
}

void batch(uint64_t digest, const std::optional<Cursor>& start) {
  if (active()) {
    Record line;
    line.add("kind", "batch").add("digest", hex(digest));
    add(start ? line.add("epoch", start->epoch).add("position", start->position) : line);
  }
}

void value(std::string_view name, uint64_t digest) {
  if (active()) {
    add(Record().add("kind", "value").add("name", std::string(name)).add("digest", hex(digest)));
  }
}

void op(const Record& line) {
  const std::string json = line.json();
  const std::scoped_lock lock(instance().mutex);
  for (const auto& file : instance().files) {
    if (file->wants_ops()) {
      file->add(json);
    }
  }
}

void note_generators(const Record& others) {
  const std::scoped_lock lock(instance().mutex);
  instance().generators = generator_digests(others);
}

void begin_update(const std::vector<at::Tensor>& weights,
                  const std::vector<at::Tensor>& gradients) {
  if (!active()) {
    return;
  }
  Recorder& all = instance();
  const std::scoped_lock lock(all.mutex);
  // Compared at each step, since programs change them after a trace has started.
  if (Record now = settings().add("kind", "settings"); now.json() != all.settings) {
    all.settings = now.json();
    all.add(now);
  }
  for (const auto& file : all.files) {
    if (file->at_first_step()) {
      file->add(digests("initial", weights).add("shapes", join(weights, describe)).json());
    }
  }
  all.add(digests("gradients", gradients));
}

void end_update(const std::vector<at::Tensor>& weights, const Record& others) {
  if (!active()) {
    return;
  }
  Recorder& all = instance();
  const std::scoped_lock lock(all.mutex);
  all.add(digests("weights", weights));
  // A generator that nothing seeds differs between runs, which is harmless while nothing uses it.
  const Record before = std::exchange(all.generators, generator_digests(others));
  Record line;
  line.add("kind", "generators");
  for (const Record::Field& field : all.generators.fields()) {
    const bool moved = before.has(field.name) && before.get(field.name) != field.value;
    line.add(field.name, moved ? field.value : "idle");
  }
  all.add(line);
  for (const auto& file : all.files) {
    file->end_step();
  }
  all.refresh();
}

}  // namespace samestep::recorder
