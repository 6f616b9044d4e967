// Converts between Entries and the byte strings of an entry file, and makes the ranks succeed
// or fail together.
#include "checkpoint/entries.h"

#include <ATen/ops/empty.h>

#include "base/error.h"
#include "base/memory.h"
#include "distributed/agreement.h"
#include "reduce/model_state.h"
#include "runtime/tensor_digest.h"
#include "runtime/unobserved.h"

namespace samestep {
namespace {

/// Makes a meta tensor of the entry's dtype and shape. The head comes from a file whose checksum
/// has not been verified yet, so the shape must be shown to match the byte count. Otherwise a
/// damaged file could cause a huge allocation, or a write past the tensor's end.
at::Tensor form_of_entry(const EntryHead& head) {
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
  return at::empty(head.shape, at::dtype(dtype->second).device(at::kMeta));
}

/// Writes the file. Tensors are copied to the CPU one at a time, so that a model on a GPU never
/// needs a whole second copy in host memory.
void write_entries(const std::filesystem::path& path, const Entries& entries) {
  EntryWriter writer(path, entries.texts.size() + entries.tensors.size() + 1);
  const auto add_text = [&](const std::string& name, const std::string& json) {
    writer.add({.name = name, .type = "json", .shape = {}, .bytes = json.size()}, json.data());
  };
  Record run = entries.settings;
  for (const Record::Field& fact : entries.facts.fields()) {
    run.add(fact.name, fact.value);
  }
  if (buffers_have_varied()) {
    run.add(kVaryingBuffers, "yes");
  }
  add_text("run", run.json());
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

at::Tensor Entries::read(const std::string& name) const {
  const Unobserved unobserved;
  const at::Tensor& form = tensors.at(name);
  require_memory("load_checkpoint", static_cast<int64_t>(form.nbytes()), 1,
                 "Load it on a larger machine.");
  at::Tensor tensor = at::empty(form.sizes(), form.options().device(at::kCPU));
  file->read(name, tensor.data_ptr());
  return tensor;
}

void Entries::read_into(const std::string& name, const at::Tensor& target) const {
  const Unobserved unobserved;
  if (is_dense(target) && target.is_cpu() && target.is_contiguous() && !target.is_conj() &&
      !target.is_neg() && describe(target) == describe(tensors.at(name))) {
    file->read(name, target.data_ptr());
    target.unsafeGetTensorImpl()->bump_version();
  } else {
    target.copy_(read(name));
  }
}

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
  together(group, "load_checkpoint", [&] {
    entries.file = std::make_shared<EntryFile>(path, [&](const EntryHead& head) -> void* {
      if (head.type == "json") {
        require_memory("load_checkpoint", static_cast<int64_t>(head.bytes), 1,
                       "Load it on a larger machine.");
        return (entries.texts[head.name] = std::string(head.bytes, '\0')).data();
      }
      entries.tensors[head.name] = form_of_entry(head);
      return nullptr;
    });
  });
  // One path can name different files on different machines, and the ranks would then resume
  // from different checkpoints.
  agree(group, "load_checkpoint",
        Record().add("the file's checksum", hex(entries.file->checksum())),
        "Load one file, from a folder that all ranks share.");
  return entries;
}

}  // namespace samestep
