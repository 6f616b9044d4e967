#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

namespace samestep {

MappedFile::MappedFile(std::string_view who, const std::filesystem::path& path) {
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

}  // namespace samestep
