// Checkpoints, for the Python package.
#include "checkpoint/fit.h"
#include "checkpoint/optimizer_exchange.h"
#include "checkpoint/resume.h"
#include "ops/binding.h"
#include "order/identity.h"
#include "reduce/model_state.h"

namespace samestep::ops {
namespace {

constexpr const char* kPython = "python";

/// Calls `work`, and returns the errno and message of its FileError, or 0 if it throws none. An op
/// cannot raise Python's OSError, so the package raises it from this result.
std::tuple<int64_t, std::string> file_error_of(const std::function<void()>& work) {
  try {
    work();
    return {0, ""};
  } catch (const FileError& error) {
    return {error.code, error.what()};
  }
}

/// A sharded tensor's name, and the fields of this rank's Piece of it.
using PieceFields = std::tuple<std::string, at::Tensor, Integers, Integers, bool>;

/// Collective. Adds Python's texts and tensors to the entries, and writes them to `path`. Returns
/// any error, and then what write_together() has returned.
auto write_file(Entries& entries, const Group& group, Text path, const Texts& texts,
                const NamedTensors& tensors, const std::vector<PieceFields>& listed) {
  entries.texts.merge(map_of(texts));
  entries.tensors.merge(map_of(tensors));
  Pieces pieces;
  for (const auto& [name, contents, shape, offsets, written] : listed) {
    pieces[name] = {.contents = contents, .shape = shape, .offsets = offsets, .written = written};
  }
  entries.language = kPython;
  uint64_t checksum = 0;
  const auto error = file_error_of(
      [&] { checksum = write_together(group, path, [&] { return entries; }, pieces); });
  return std::tuple(error, to_python(checksum));
}

/// Collective. Replaces the entries with those of the file at `path`.
auto read_file(Entries& entries, const Group& group, Text path) {
  return file_error_of([&] {
    entries = read_together(group, path);
    entries.language = kPython;
  });
}

auto contents(const Entries& entries) {
  return std::tuple(dict_of(entries.texts), dict_of(entries.tensors));
}

auto read_into(const Entries& entries, Text name, const at::Tensor& target,
               const Integers& offsets) {
  return file_error_of([&] { entries.read_into(name, target, offsets); });
}

void note(Entries& entries, Text name, int64_t batch_size, bool batched, int64_t lanes,
          bool drop_last) {
  note_loader(
      entries, name,
      {.batch_size = batch_size, .drop_last = drop_last, .batched = batched, .lanes = lanes});
}

uint64_t checksum_of(const Entries& entries) {
  return entries.file->file.checksum();
}

NamedTensors gather_states(const Group& group, at::Device device, const Texts& others) {
  return dict_of(gather_generators(group, device, map_of(others)));
}

void add_states(Entries& entries, const NamedTensors& states) {
  add_generators(entries, map_of(states));
}

NamedTensors saved_states(const Entries& entries) {
  return dict_of(saved_generators(entries));
}

std::tuple<std::optional<int64_t>, Texts> restore_states(const Group& group, at::Device device,
                                                         const NamedTensors& saved) {
  const OthersToRestore others = restore_generators(group, device, map_of(saved));
  return {others.key, dict_of(others.states)};
}

void require_all(const Entries& entries, const std::vector<std::string>& names) {
  require_whole(entries, {names.begin(), names.end()});
}

bool repeats(const Entries& entries, const std::vector<std::string>& names) {
  return should_repeat(entries, {names.begin(), names.end()});
}

/// The epoch, position, loss and digest of the gradients of each step in a journal.
auto journal_steps(Text path, uint64_t id, Text loader) {
  std::vector<std::tuple<int64_t, int64_t, double, int64_t>> steps;
  for (const TrainedStep& step : read_journal({.checkpoint = path, .id = id, .loader = loader})) {
    steps.emplace_back(step.epoch, step.position, step.loss, to_python(step.gradients));
  }
  return steps;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<Entries>("_Checkpoint")
      .method("write", write_file, "group", "path", "texts", "tensors", "pieces")
      .method("read", read_file, "group", "path")
      .method("contents", contents)
      .method("read_into", read_into, "name", "target", "offsets")
      .method("object_entry", object_entry, "name")
      .method("optimizer_node", python_optimizer_node, "entry")
      .method("note_loader", note, "name", "batch_size", "batched", "lanes", "drop_last")
      .method("checksum", checksum_of)
      .method("add_generators", add_states, "states")
      .method("generators", saved_states)
      .method("require_whole", require_all, "names")
      .method("should_repeat", repeats, "names")
      .method("takes_buffer_shapes", takes_buffer_shapes)
      .method("changed_settings", changed_settings);
  define(lib, "_checkpoint()", handle_of<Entries>, "_Checkpoint");
  define(lib,
         "_gather_generators(str group, Device device, Dict(str, str) others) -> Dict(str, Tensor)",
         gather_states);
  define(lib,
         "_restore_generators(str group, Device device, Dict(str, Tensor) saved) -> "
         "(int?, Dict(str, str))",
         restore_states);
  define(lib, "_remove_journal(str path) -> ()", remove_journal);
  define(lib, "_read_journal(str path, int id, str loader) -> ((int, int, float, int)[])",
         journal_steps);
  define(lib, "_check_name(str who, str name) -> ()", check_name);
  define(lib, "_check_module(str name, (str, str)[] saved, (str, str)[] own) -> ()", check_module);
  define(lib, "_changed_setting(str name, str saved, str now) -> str", changed_setting);
  define(lib, "_buffers_have_varied() -> bool", [] { return buffers_have_varied().load(); });
  define(lib, "_loader_text(str state, int global_batch) -> str", loader_text);
}

}  // namespace samestep::ops
