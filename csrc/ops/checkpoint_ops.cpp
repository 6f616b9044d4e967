// Checkpoints, for the Python package.
#include "ops/loader_fields.h"
#include "train/checkpoint/fit.h"
#include "train/checkpoint/optimizer_exchange.h"
#include "train/checkpoint/resume.h"
#include "train/model_state/model_state.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<Piece> =
    std::tuple(&Piece::contents, &Piece::shape, &Piece::offsets, &Piece::written);
template <>
inline constexpr auto kFields<OthersToRestore> =
    std::tuple(&OthersToRestore::key, &OthersToRestore::states);

namespace {

auto for_this_run(Entries entries) {
  entries.language = "python";
  return handle<Entries>(std::move(entries));
}

/// Collective. Adds Python's texts and tensors to the entries, and does write_together().
uint64_t write_file(Entries& entries, const Group& group, Text path,
                    std::map<std::string, std::string> texts,
                    std::map<std::string, at::Tensor> tensors, const Pieces& pieces) {
  entries.texts.merge(texts);
  entries.tensors.merge(tensors);
  return write_together(group, path, [&] { return entries; }, pieces);
}

auto read_file(const Group& group, Text path) {
  return for_this_run(read_together(group, path));
}

auto contents(const Entries& entries) {
  return std::tuple(entries.texts, entries.tensors, entries.file->file.checksum());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  Class<Entries>("_Checkpoint")
      .method("write", write_file, "group", "path", "texts", "tensors", "pieces")
      .method("contents", contents)
      .method("read_into", &Entries::read_into, "name", "target", "offsets")
      .method("object_entry", object_entry, "name")
      .method("optimizer_node", python_optimizer_node, "entry")
      .method("note_loader", note_loader, "name", "rules")
      .method("add_generators", add_generators, "states")
      .method("generators", saved_generators)
      .method("require_whole", require_whole, "names")
      .method("should_repeat", should_repeat, "names")
      .method("takes_buffer_shapes", takes_buffer_shapes)
      .method("changed_settings", changed_settings)
      .method("note_resume", +[](Entries& entries) { note_resume(saved_run(entries)); });
  define(lib, "_new_checkpoint", [] { return for_this_run({}); });
  define(lib, "_read_checkpoint", read_file, "group", "path");
  define(lib, "_gather_generators", gather_generators, "group", "device", "others");
  define(lib, "_restore_generators", restore_generators, "group", "device", "saved");
  define(lib, "_remove_journal", remove_journal, "path");
  define(lib, "_read_journal", read_journal, "name");
  define(lib, "_check_name", check_name, "who", "name");
  define(lib, "_check_module", check_module, "name", "saved", "own");
  define(
      lib, "_changed_platform", [](Text saved) { return changed_platform(Record::parse(saved)); },
      "saved");
  define(lib, "_changed_setting", changed_setting, "name", "saved", "now");
  define(lib, "_buffers_have_varied", [] { return buffers_have_varied.load(); });
  define(lib, "_loader_text", loader_text, "state", "global_batch");
}

}  // namespace samestep::ops
