#include "train/entries.h"

#include <ATen/ops/empty.h>

#include "data/state_check.h"
#include "determinism/digests.h"
#include "determinism/settings.h"
#include "determinism/unobserved.h"
#include "distributed/agreement.h"
#include "order/error.h"
#include "order/memory.h"
#include "train/entry_file.h"

namespace samestep {
namespace {

Record with_platform(const Record& run) {
  Record all = platform();
  for (const Record::Field& field : run.fields()) {
    all.add(field.name, field.value);
  }
  return all;
}

at::Tensor room_for_tensor(const EntryHead& head) {
  static const auto dtypes = [] {
    std::map<std::string, at::ScalarType> known;
    for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
      if (const auto dtype = static_cast<at::ScalarType>(i); !c10::isQIntType(dtype)) {
        known.emplace(dtype_name(dtype), dtype);
      }
    }
    return known;
  }();
  const auto dtype = dtypes.find(head.type);
  require(dtype != dtypes.end(), "this torch has no dtype {}", printable(head.type.substr(0, 40)));
  auto span = static_cast<int64_t>(c10::elementSize(dtype->second));
  bool fits = true;
  for (const int64_t size : head.shape) {
    fits = fits && size >= 0 && !__builtin_mul_overflow(span, std::max<int64_t>(size, 1), &span);
  }
  const bool empty = std::ranges::count(head.shape, 0) > 0;
  require(fits && std::cmp_equal(empty ? 0 : span, head.bytes),
          "a tensor's shape does not fit its bytes");
  return at::empty(head.shape, dtype->second);
}

}  // namespace

void together(const Peers& peers, std::string_view who, const std::function<void()>& work) {
  if (peers.size == 1) {
    work();
    return;
  }
  Record outcome;
  try {
    work();
  } catch (const FileError& error) {
    outcome.add("_error", error.what()).add("_errno", error.code);
  } catch (const std::invalid_argument& error) {
    outcome.add("_error", error.what()).add("_invalid", 1);
  } catch (const std::exception& error) {
    outcome.add("_error", error.what());
  }
  const std::vector<Record> all = agree(peers, who, outcome, "");
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const std::string message = text("{} (on rank {})", all[rank].get("_error"), rank);
    if (all[rank].has("_errno")) {
      throw FileError(message, static_cast<int>(all[rank].integer("_errno")));
    }
    require(!all[rank].has("_invalid"), "{}", message);
    require<std::runtime_error>(!all[rank].has("_error"), "{}", message);
  }
}

void write_entries(const std::filesystem::path& path, const Entries& entries, const Record& run) {
  const Unobserved unobserved;
  EntryWriter writer(path, entries.texts.size() + entries.tensors.size() + 1);
  const auto add_text = [&](const std::string& name, const std::string& json) {
    writer.add({.name = name, .type = "json", .shape = {}, .bytes = json.size()}, json.data());
  };
  add_text("run", with_platform(run).json());
  for (const auto& [name, json] : entries.texts) {
    add_text(name, json);
  }
  for (const auto& [name, tensor] : entries.tensors) {
    require(is_dense(tensor) && !tensor.is_quantized() && !entries.texts.contains(name),
            "save_checkpoint: a tensor must be dense, unquantized and hold its data, under a name "
            "of its own; {} is not. Save sharded models with torch.distributed.checkpoint.",
            name);
    const at::Tensor bytes = bytes_of(tensor).cpu();
    writer.add({.name = name,
                .type = dtype_name(tensor.scalar_type()),
                .shape = tensor.sizes().vec(),
                .bytes = bytes.nbytes()},
               bytes.const_data_ptr());
  }
  writer.commit();
}

Entries read_together(const Peers& peers, const std::filesystem::path& path) {
  const Unobserved unobserved;
  Entries entries;
  uint64_t checksum = 0;
  together(peers, "load_checkpoint", [&] {
    std::error_code unreadable;  // read_entries() reports it.
    const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, unreadable));
    require_memory("load_checkpoint", unreadable ? 0 : bytes, 1, "Load it on a larger machine.");
    checksum = read_entries(path, [&](const EntryHead& head) -> void* {
      if (head.type == "json") {
        return (entries.texts[head.name] = std::string(head.bytes, '\0')).data();
      }
      return (entries.tensors[head.name] = room_for_tensor(head)).data_ptr();
    });
  });
  agree(peers, "load_checkpoint", Record().add("the file's checksum", hex(checksum)),
        "Load one file, from a folder that all ranks share.");
  return entries;
}

std::vector<std::string> changed_settings(const Entries& entries, const Record& run) {
  const auto json = entries.texts.find("run");
  const Record saved = Record::parse(json == entries.texts.end() ? "{}" : json->second);
  const Record now = with_platform(run);
  std::vector<std::string> warnings;
  for (const auto& [name, value, quoted] : now.fields()) {
    if (saved.has(name) && saved.get(name) != value) {
      warnings.push_back(changed_setting(name, saved.get(name), value));
    }
  }
  return warnings;
}

}  // namespace samestep
