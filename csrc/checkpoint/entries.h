// Holds a checkpoint's contents in memory, and lets the ranks write and read them together. The C++
// and the Python checkpoints both use it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "distributed/collectives.h"
#include "runtime/settings.h"

namespace samestep {

/// A checkpoint's JSON texts and tensors, by name. docs/formats.md gives the names.
struct Entries {
  std::map<std::string, std::string> texts;
  std::map<std::string, at::Tensor> tensors;
  /// The settings of this run on which the bits depend. A save writes them as the entry "run", and
  /// a load compares them with that entry.
  Record settings = platform();
};

/// Collective. Rank 0 alone calls `collect` and writes the entries that it returns. If that fails,
/// all ranks throw, and any earlier file stays as it was.
void write_together(const Group& group, const std::filesystem::path& path,
                    const std::function<Entries()>& collect);

/// Collective. Every rank reads the file, and gets its tensors on the CPU. All ranks throw if one
/// of them cannot read it, or if they see different files.
Entries read_together(const Group& group, const std::filesystem::path& path);

}  // namespace samestep
