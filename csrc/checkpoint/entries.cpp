// Converts between Entries and the byte strings of an entry file, and makes the ranks succeed
// or fail together.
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

/// Allocates the tensor that an entry is read into. The head comes from a file whose checksum has
/// not been verified yet, so the shape must be shown to match the byte count. Otherwise a damaged
/// file could cause a huge allocation, or a write past the tensor's end.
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
  // Count a size of 0 as 1 here, so that it cannot hide an overflow among the other sizes.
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

/// Writes the file. Tensors are copied to the CPU one at a time, so that a model on a GPU never
/// needs a whole second copy in host memory.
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
  // Check that every rank is in this call before touching the file. A call that only rank 0 makes
  // then fails without having replaced the earlier checkpoint.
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
    // An error is ignored here, because read_entries() reports an unreadable file with its remedy.
    std::error_code unreadable;
    const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, unreadable));
    require_memory("load_checkpoint", unreadable ? 0 : bytes, 1, "Load it on a larger machine.");
    checksum = read_entries(path, [&](const EntryHead& head) -> void* {
      if (head.type == "json") {
        return (entries.texts[head.name] = std::string(head.bytes, '\0')).data();
      }
      return (entries.tensors[head.name] = room_for_tensor(head)).data_ptr();
    });
  });
  // One path can name different files on different machines, and the ranks would then resume
  // from different checkpoints.
  agree(group, "load_checkpoint", Record().add("the file's checksum", hex(checksum)),
        "Load one file, from a folder that all ranks share.");
  return entries;
}

}  // namespace samestep
