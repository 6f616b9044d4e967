#include "checkpoint/entries.h"

#include <ATen/ops/empty.h>

#include "base/error.h"
#include "base/memory.h"
#include "checkpoint/entry_file.h"
#include "distributed/agreement.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"

namespace samestep {
namespace {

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

void write_entries(const std::filesystem::path& path, const Entries& entries) {
  EntryWriter writer(path, entries.texts.size() + entries.tensors.size() + 1);
  const auto add_text = [&](const std::string& name, const std::string& json) {
    writer.add({.name = name, .type = "json", .shape = {}, .bytes = json.size()}, json.data());
  };
  add_text("run", entries.settings.json());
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

}  // namespace

void write_together(const Group& group, const std::filesystem::path& path,
                    const std::function<Entries()>& collect) {
  const Unobserved unobserved;
  // The ranks meet before the file is touched, so that a call on one rank alone replaces nothing.
  agree(group, "save_checkpoint");
  together(group, "save_checkpoint", [&] {
    if (group.rank() == 0) {
      write_entries(path, collect());
    }
  });
}

Entries read_together(const Group& group, const std::filesystem::path& path) {
  const Unobserved unobserved;
  Entries entries;
  uint64_t checksum = 0;
  together(group, "load_checkpoint", [&] {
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
  agree(group, "load_checkpoint", Record().add("the file's checksum", hex(checksum)),
        "Load one file, from a folder that all ranks share.");
  return entries;
}

}  // namespace samestep
