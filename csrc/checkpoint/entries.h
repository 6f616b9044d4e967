// A checkpoint's contents, and how the ranks write and read them together.
#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "distributed/collectives.h"
#include "runtime/settings.h"

namespace samestep {

/// docs/formats.md gives the names of the entries.
struct Entries {
  std::map<std::string, std::string> texts;
  std::map<std::string, at::Tensor> tensors;
  /// This run's settings, on which the bits depend. A save writes them as the entry "run", and a
  /// load compares them with that entry.
  Record settings = platform();
};

/// Collective. Rank 0 alone calls `collect` and writes the entries that it returns. If that fails,
/// all ranks throw, and any earlier file stays as it was.
void write_together(const Group& group, const std::filesystem::path& path,
                    const std::function<Entries()>& collect);

/// Collective. Every rank reads the file. All throw if one cannot, or if they see different files.
Entries read_together(const Group& group, const std::filesystem::path& path);

}  // namespace samestep
