// Checkpoints and the rules of a Checkpointer, for the Python package.
#include <csignal>

#include "ops/loader_fields.h"
#include "train/checkpoint/fit.h"
#include "train/checkpoint/optimizer_exchange.h"
#include "train/checkpoint/resume.h"
#include "train/checkpoint/run_folder.h"
#include "train/checkpoint/save_schedule.h"
#include "train/checkpoint/unsaved.h"
#include "train/model_state/model_state.h"

namespace samestep::ops {

template <>
inline constexpr auto kFields<Piece> =
    std::tuple(&Piece::contents, &Piece::shape, &Piece::offsets, &Piece::written);
template <>
inline constexpr auto kFields<ShardReport> =
    std::tuple(&ShardReport::checksum, &ShardReport::rows, &ShardReport::weights);
template <>
inline constexpr auto kFields<Written> =
    std::tuple(&Written::checksum, &Written::weights, &Written::bytes);
template <>
inline constexpr auto kFields<OwnNews> =
    std::tuple(&OwnNews::signal, &OwnNews::writing, &OwnNews::failed);
template <>
inline constexpr auto kFields<Decision> =
    std::tuple(&Decision::failed, &Decision::save, &Decision::signal);
template <>
inline constexpr auto kFields<OthersToRestore> =
    std::tuple(&OthersToRestore::key, &OthersToRestore::states);

namespace {

auto for_this_run(Entries entries) {
  entries.language = "python";
  return handle<Entries>(std::move(entries));
}

/// Adds Python's texts and tensors to the entries, and makes this rank's draft.
auto draft(Entries& entries, bool leads, std::map<std::string, std::string> texts,
           std::map<std::string, at::Tensor> tensors, Pieces pieces) {
  entries.texts.merge(texts);
  entries.tensors.merge(tensors);
  return handle<Draft>(leads ? std::move(entries) : Entries(), std::move(pieces));
}

void set_apart(Draft& draft, const Handle<HostMemory>& memory,
               const std::vector<std::string>& models) {
  draft.set_apart(memory->value, models);
}

/// Opens a main file that this rank has fetched from elsewhere, without its shards.
auto open_fetched(Text path) {
  const Unobserved unobserved;
  Entries entries;
  entries.file = std::make_shared<TensorFile>(path);
  take_contents(entries, path, /*fetched=*/true);
  return for_this_run(std::move(entries));
}

auto shards_to_verify(const Entries& entries, int64_t rank, int64_t ranks) {
  return entries.shards->to_verify(rank, ranks);
}

void verify_shards(const Entries& entries, int64_t rank, int64_t ranks) {
  entries.shards->verify(rank, ranks);
  begin_movement(Moving::Reading, 0);
}

auto shards_to_read(const Entries& entries, Text name, const Integers& sizes,
                    const Integers& offsets) {
  return entries.shards->to_read(name, sizes, offsets);
}

auto read_file(const Group& group, Text path) {
  return for_this_run(read_together(group, path));
}

auto contents(const Entries& entries) {
  return std::tuple(entries.texts, entries.tensors, entries.file->file.checksum());
}

using Line = std::optional<ProgressLine>;

void note_movement(Moving kind, uint64_t done, uint64_t total) {
  begin_movement(kind, total);
  movement.done = done;
}

/// For a loader's worker. Schedulers and torchrun signal a rank's workers along with it, and their
/// death would end the rank before it has saved. So only the rank's own SIGTERM ends a worker.
void outlast_signals(int rank_process) {
  static std::atomic<pid_t> rank;
  rank = rank_process;
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int number, siginfo_t* info, void* /*context*/) {
    if (number == SIGTERM && info->si_pid == rank) {
      _exit(0);
    }
  };
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGUSR1, &action, nullptr);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, lib) {
  const Class<HostMemory> without_methods("_HostMemory");
  Class<Draft>("_Draft")
      .method("set_apart", set_apart, "memory", "models")
      .method("is_sharded", &Draft::is_sharded)
      .method("write", &Draft::write, "group", "path")
      .method("agree_on_pieces", &Draft::agree_on_pieces, "group")
      .method("write_own_shard", &Draft::write_own_shard, "path", "rank")
      .method("write_main", &Draft::write_main, "path", "reports");
  Class<Entries>("_Checkpoint")
      .method("draft", draft, "leads", "texts", "tensors", "pieces")
      .method("shards_to_verify", shards_to_verify, "rank", "ranks")
      .method("verify_shards", verify_shards, "rank", "ranks")
      .method("shards_to_read", shards_to_read, "name", "sizes", "offsets")
      .method("contents", contents)
      .method("read_into", &Entries::read_into, "name", "target", "offsets")
      .method("object_entry", object_entry, "name")
      .method("optimizer_node", python_optimizer_node, "entry")
      .method("note_loader", note_loader, "name", "rules")
      .method("add_generators", add_generators, "states")
      .method("generators", saved_generators)
      .method("require_whole", require_whole, "names")
      .method("added_since", added_since, "names")
      .method("should_repeat", should_repeat, "names")
      .method("takes_buffer_shapes", takes_buffer_shapes)
      .method("changed_settings", changed_settings)
      .method("note_resume", +[](Entries& entries) { note_resume(saved_run(entries)); });
  define(lib, "_new_checkpoint", [] { return for_this_run({}); });
  define(lib, "_read_checkpoint", read_file, "group", "path");
  define(lib, "_open_fetched", open_fetched, "path");
  define(lib, "_host_memory", handle_of<HostMemory>);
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

  Class<SaveSchedule>("_SaveSchedule")
      .method("steps", &SaveSchedule::steps)
      .method("note_resume", &SaveSchedule::note_resume, "steps")
      .method("begin_save", &SaveSchedule::begin_save)
      .method("note_failure", &SaveSchedule::note_failure)
      .method("maximum", &SaveSchedule::maximum, "own")
      .method("end_step", &SaveSchedule::end_step, "own")
      .method("end_run", &SaveSchedule::end_run, "own");
  define(lib, "_unsaved_parameter", unsaved_parameter, "optimizer", "parameters", "saved", "held");
  define(lib, "_refuse_unsaved", refuse_unsaved, "what");
  define(lib, "_added_warning", added_warning, "added");
  Class<Line>("_ProgressLine").method("end", +[](Line& line) { line.reset(); });
  define(lib, "_save_schedule", handle_of<SaveSchedule, Group, int64_t, double>, "group", "steps",
         "seconds");
  define(
      lib, "_progress_line",
      [](Text name, bool wanted) { return handle<Line>(std::in_place, name, wanted); }, "name",
      "wanted");
  define(lib, "_note_movement", note_movement, "kind", "done", "total");
  define(lib, "_require_local", require_local, "who", "path");
  define(lib, "_require_writable", require_writable, "path");
  define(lib, "_checkpoint_name", checkpoint_name, "steps");
  define(lib, "_checkpoints_among", checkpoints_among, "names");
  define(lib, "_outdated", outdated, "names", "newest", "keep", "damaged");
  define(lib, "_saved_line", saved_line, "path", "written");
  define(lib, "_resumed_line", resumed_line, "path", "run");
  define(lib, "_passed_over", passed_over, "reasons", "has_older");
  define(lib, "_outlast_signals", outlast_signals, "rank_process");
  define(lib, "_is_damage", is_damage, "error");
}

}  // namespace samestep::ops
