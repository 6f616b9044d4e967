// The reducer and checkpoints, for the Python package.
#include "checkpoint/fit.h"
#include "ops/binding.h"
#include "reduce/reduction.h"

namespace samestep::ops {
namespace {

using NamedTensors = c10::Dict<std::string, at::Tensor>;

/// Reduction::begin(), with the step given as its fields. `slot_keys` holds the slot and the key of
/// each of this rank's micro-batches.
void begin_step(Reduction& reduction, const Group& group, int64_t epoch, int64_t position,
                int64_t slots, int64_t ranks, int64_t rank,
                const std::vector<std::tuple<int64_t, int64_t>>& slot_keys,
                const Tensors& parameters, const Tensors& buffers) {
  StepInfo step{.epoch = epoch, .position = position, .slots = slots, .ranks = ranks, .rank = rank};
  for (const auto& [slot, key] : slot_keys) {
    step.micro_batches.push_back({.slot = slot, .key = static_cast<uint64_t>(key)});
  }
  reduction.begin(group, std::move(step), parameters, buffers);
}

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

/// Collective. Adds Python's texts and tensors to the entries, and writes them to `path`.
auto write_file(Entries& entries, const Group& group, Text path, const Texts& texts,
                const NamedTensors& tensors) {
  for (const auto& entry : texts) {
    entries.texts[entry.key()] = entry.value();
  }
  for (const auto& entry : tensors) {
    entries.tensors[entry.key()] = entry.value();
  }
  return file_error_of([&] { write_together(group, path, [&] { return entries; }); });
}

/// Collective. Replaces the entries with those of the file at `path`.
auto read_file(Entries& entries, const Group& group, Text path) {
  return file_error_of([&] { entries = read_together(group, path); });
}

auto contents(const Entries& entries) {
  std::tuple<Texts, NamedTensors> out;
  for (const auto& [name, json] : entries.texts) {
    std::get<Texts>(out).insert(name, json);
  }
  for (const auto& [name, tensor] : entries.tensors) {
    std::get<NamedTensors>(out).insert(name, tensor);
  }
  return out;
}

void note(Entries& entries, Text name, int64_t batch_size, bool batched, int64_t lanes) {
  note_loader(entries, name, {.batch_size = batch_size, .batched = batched, .lanes = lanes});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<Reduction>("_Reduction")
      .method("begin", begin_step, "group", "epoch", "position", "slots", "ranks", "rank",
              "slot_keys", "parameters", "buffers")
      .method("enter", &Reduction::enter)
      .method("leave", &Reduction::leave, "loss", "weight")
      .method("finish", &Reduction::finish, "group")
      .method("abandon", &Reduction::abandon, "group", "reason")
      .method("bytes_sent", &Reduction::bytes_sent);
  define(lib, "_reduction()", handle_of<Reduction>, "_Reduction");
  define(lib, "_adopt_rank_0(str group, Tensor[] parameters, Tensor[] buffers) -> ()",
         adopt_rank_0);
  define(lib, "_needs_backward(Tensor loss, float weight) -> bool", needs_backward);

  Class<Entries>("_Checkpoint")
      .method("write", write_file, "group", "path", "texts", "tensors")
      .method("read", read_file, "group", "path")
      .method("contents", contents)
      .method("object_entry", object_entry, "name")
      .method("note_loader", note, "name", "batch_size", "batched", "lanes")
      .method("changed_settings", changed_settings);
  define(lib, "_checkpoint()", handle_of<Entries>, "_Checkpoint");
  define(lib, "_check_name(str who, str name) -> ()", check_name);
  define(lib, "_check_module(str name, (str, str)[] saved, (str, str)[] own) -> ()", check_module);
  define(lib, "_loader_text(str state, int global_batch) -> str", loader_text);
}

}  // namespace samestep::ops
