// A file's bytes, mapped into memory for reading.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace samestep {

/// Copies share the mapping. It holds no descriptor, and the pages belong to the system's cache, so
/// all ranks and workers of a machine share them.
class MappedFile {
 public:
  MappedFile() = default;
  /// Throws FileError, in the name of `who`, unless `path` is a regular file that can be read.
  MappedFile(std::string_view who, const std::filesystem::path& path);

  std::string_view bytes() const { return {start_.get(), size_}; }

 private:
  std::shared_ptr<char> start_;
  size_t size_ = 0;
};

}  // namespace samestep
