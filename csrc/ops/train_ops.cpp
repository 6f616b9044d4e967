// Collectives, the reducer and checkpoints, for the Python package. A process group crosses as its
// name, which is empty for a group of one.
#include "data/metrics.h"
#include "distributed/agreement.h"
#include "ops/translate.h"
#include "train/entries.h"
#include "train/entry_file.h"
#include "train/reduction.h"

namespace samestep::ops {
namespace {

using Integers = std::vector<int64_t>;
using Strings = std::vector<std::string>;
using Tensors = std::vector<at::Tensor>;

Strings agree_on(const std::string& group, const std::string& who, const std::string& fields,
                 const std::string& remedy) {
  Strings all;
  for (const Record& record : agree(Peers::named(group), who, Record::parse(fields), remedy)) {
    all.push_back(record.json());
  }
  return all;
}

/// `last` is empty, or epoch, position, samples, real and even.
Integers keep_rows(const std::string& group, const Integers& last, const Integers& rows,
                   const std::string& form) {
  std::optional<Handed> handed;
  if (!last.empty()) {
    handed = {.epoch = last[0],
              .position = last[1],
              .samples = last[2],
              .real = last[3],
              .even = last.at(4) != 0};
  }
  return rows_to_keep(Peers::named(group), handed, rows, form);
}

at::Tensor gather_rows(const std::string& group, const at::Tensor& rows) {
  return Peers::named(group).gather_rows("gather_for_metrics", rows);
}

struct ReductionHandle : torch::CustomClassHolder {
  ReductionHandle(std::string name, const Tensors& parameters, const Tensors& buffers)
      : group(std::move(name)), reduction(Peers::named(group), parameters, buffers) {}

  /// `step` is epoch, position, slots, ranks and rank.
  void begin(const Integers& step, const Integers& slots, const Integers& keys,
             const Tensors& parameters, const Tensors& buffers) {
    StepInfo info{.epoch = step[0],
                  .position = step[1],
                  .slots = step[2],
                  .ranks = step[3],
                  .rank = step.at(4)};
    for (size_t i = 0; i < slots.size(); ++i) {
      info.micro_batches.push_back({.slot = slots[i], .key = static_cast<uint64_t>(keys.at(i))});
    }
    reduction.begin(Peers::named(group), std::move(info), parameters, buffers);
  }
  void enter() { reduction.enter(); }
  void leave(const at::Tensor& loss, double weight) { reduction.leave(loss, weight); }
  at::Tensor finish() { return reduction.finish(Peers::named(group)); }
  void abandon(const std::optional<std::string>& reason) {
    const Peers peers = reason ? Peers::named(group) : Peers();
    reduction.abandon(reason ? &peers : nullptr, reason.value_or(""));
  }
  int64_t bytes_sent() const { return reduction.bytes_sent(); }

  std::string group;
  Reduction reduction;
};

c10::intrusive_ptr<ReductionHandle> make_reduction(const std::string& group,
                                                   const Tensors& parameters,
                                                   const Tensors& buffers) {
  return c10::make_intrusive<ReductionHandle>(group, parameters, buffers);
}

/// errno and the message of a FileError, which Python raises as an OSError; else 0.
template <typename Work>
std::tuple<int64_t, std::string> file_error_of(const Work& work) {
  try {
    work();
    return {0, ""};
  } catch (const FileError& error) {
    return {error.code, error.what()};
  }
}

struct CheckpointHandle : torch::CustomClassHolder {
  using Texts = c10::Dict<std::string, std::string>;
  using NamedTensors = c10::Dict<std::string, at::Tensor>;

  std::tuple<int64_t, std::string> write(const std::string& group, const std::string& path,
                                         const Texts& texts, const NamedTensors& tensors,
                                         const std::string& run) {
    for (const auto& entry : texts) {
      entries.texts[entry.key()] = entry.value();
    }
    for (const auto& entry : tensors) {
      entries.tensors[entry.key()] = entry.value();
    }
    const Peers peers = Peers::named(group);
    return file_error_of([&] {
      together(peers, "save_checkpoint", [&] {
        if (peers.rank == 0) {
          write_entries(path, entries, Record::parse(run));
        }
      });
    });
  }

  std::tuple<int64_t, std::string> read(const std::string& group, const std::string& path) {
    return file_error_of([&] { entries = read_together(Peers::named(group), path); });
  }

  /// The texts, the tensors, and a warning for each setting that has changed.
  std::tuple<Texts, NamedTensors, Strings> contents(const std::string& run) {
    Texts texts;
    NamedTensors tensors;
    for (const auto& [name, json] : entries.texts) {
      texts.insert(name, json);
    }
    for (const auto& [name, tensor] : entries.tensors) {
      tensors.insert(name, tensor);
    }
    return {texts, tensors, changed_settings(entries, Record::parse(run))};
  }

  Entries entries;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(samestep, library) {
  library.class_<ReductionHandle>("_Reduction")
      .def("begin", Translated<&ReductionHandle::begin>::call)
      .def("enter", &ReductionHandle::enter)
      .def("leave", &ReductionHandle::leave)
      .def("finish", Translated<&ReductionHandle::finish>::call)
      .def("abandon", &ReductionHandle::abandon)
      .def("bytes_sent", &ReductionHandle::bytes_sent);
  library.class_<CheckpointHandle>("_Checkpoint")
      .def(torch::init<>())
      .def("write", Translated<&CheckpointHandle::write>::call)
      .def("read", Translated<&CheckpointHandle::read>::call)
      .def("contents", Translated<&CheckpointHandle::contents>::call);
  define<make_reduction>(library, "_reduction");
  define<check_micro_batch>(library, "_check_micro_batch");
  define<agree_on>(library, "_agree");
  define<keep_rows>(library, "_rows_to_keep");
  define<gather_rows>(library, "_gather_rows");
}

}  // namespace samestep::ops
