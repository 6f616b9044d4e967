// Holds a checkpoint's contents in memory, and lets the ranks write and read them together. The C++
// and the Python checkpoints both use it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "base/settings.h"
#include "distributed/collectives.h"
#include "train/checkpoint/shards.h"

namespace samestep {

/// The field of the entry "run" that records buffers_have_varied.
inline constexpr const char* kVaryingBuffers = "varying_buffers";
/// The field that records Entries::language.
inline constexpr const char* kLanguage = "language";

/// A checkpoint's JSON texts and tensors, by name. docs/formats.md gives the names.
struct Entries {
  std::map<std::string, std::string> texts;
  /// In entries that were read, these are meta tensors, which have only a dtype and a shape. The
  /// contents stay in `file` until they are asked for, so a load needs no room for a second model.
  std::map<std::string, at::Tensor> tensors;
  std::shared_ptr<TensorFile> file = nullptr;
  std::shared_ptr<Shards> shards = nullptr;
  /// The settings of this run on which the bits depend. A save writes them as the entry "run", and
  /// a load compares them with that entry.
  Record settings = platform();
  /// The language of this run, which is "c++" or "python".
  std::string language = "c++";
  /// Further names in `tensors`, each with the name of the tensor in the file that it stands for.
  std::map<std::string, std::string> aliases = {};

  /// Reads a tensor from the file, onto the CPU.
  at::Tensor read(const std::string& name) const;
  /// Reads a tensor into `target`, and converts it as copy_() does. `target` has its shape, or is
  /// the piece of it that starts at `offsets`.
  void read_into(const std::string& name, const at::Tensor& target,
                 std::vector<int64_t> offsets = {}) const;
};

/// Collective. Rank 0 alone calls `collect` and writes the entries that it returns, and each rank
/// writes its `pieces` of further tensors. If any of that fails, all ranks throw, and any earlier
/// checkpoint stays as it was. Returns the new file's checksum on rank 0, and 0 on the others.
uint64_t write_together(const Group& group, const std::filesystem::path& path,
                        const std::function<Entries()>& collect, const Pieces& pieces = {});

/// Collective. Every rank verifies the file, and reads its texts, and the ranks verify its shards.
/// All ranks throw if one of them cannot read it, or if they see different files. If a save
/// replaces the checkpoint meanwhile, they read the old one or the new one. The error has the code
/// ENOENT only if no rank finds the file, since a program may take that to mean that it starts
/// afresh.
Entries read_together(const Group& group, const std::filesystem::path& path);

}  // namespace samestep
