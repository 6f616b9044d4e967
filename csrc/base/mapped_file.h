// A file's bytes, mapped into memory for reading.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <memory>
#include <string_view>

#include "base/error.h"

namespace samestep {

/// Copies share the mapping. It holds no descriptor, and the pages belong to the system's cache, so
/// all ranks and workers of a machine share them.
class MappedFile {
 public:
  MappedFile() = default;
  /// Throws FileError, in the name of `who`, unless `path` is a regular file that can be read.
  MappedFile(std::string_view who, const std::filesystem::path& path) {
    std::error_code error;
    // This refuses folders, and pipes, which open() would wait on.
    size_ = std::filesystem::file_size(path, error);
    if (!error && size_ > 0) {
      const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
      void* start =
          descriptor < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
      if (start == MAP_FAILED) {
        error.assign(errno, std::generic_category());
      } else {
        start_.reset(static_cast<char*>(start),
                     [size = size_](char* mapped) { munmap(mapped, size); });
      }
      if (descriptor >= 0) {
        close(descriptor);
      }
    }
    if (error) {
      throw FileError(text("{}: cannot read {}: {}. Check the path.", who, printable(path.string()),
                           error.message()),
                      error.value());
    }
  }

  std::string_view bytes() const { return {start_.get(), size_}; }

 private:
  std::shared_ptr<char> start_;
  size_t size_ = 0;
};

}  // namespace samestep
