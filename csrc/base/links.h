// Follows symbolic links one at a time. The files that belong to a checkpoint lie beside it, and if
// it is a link they may lie beside the link, beside its target, or anywhere in between.
#pragma once

#include <filesystem>
#include <vector>

namespace samestep {

/// `path`, and then each path that its symbolic links lead to. The last need not exist, and is a
/// link itself only if the links form a loop.
inline std::vector<std::filesystem::path> links_from(const std::filesystem::path& path) {
  constexpr size_t kMostLinks = 40;
  std::vector paths{path};
  std::error_code no_link;
  while (paths.size() <= kMostLinks) {
    const std::filesystem::path target = std::filesystem::read_symlink(paths.back(), no_link);
    if (no_link) {
      break;
    }
    paths.push_back(paths.back().parent_path() / target);
  }
  return paths;
}

}  // namespace samestep
