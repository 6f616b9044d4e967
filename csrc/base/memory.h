// Memory for large tables: a check that one can fit, and pages that cost nothing until touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/lifetime.h"

namespace samestep {

/// Throws std::invalid_argument unless `count` items of `item_bytes` each fit the machine's memory,
/// the cgroup's limit and the address-space limit. This gives the caller an error that names `who`
/// and `remedy`, where allocating could get the process killed.
void require_memory(std::string_view who, int64_t count, int64_t item_bytes,
                    std::string_view remedy);

/// Asks the kernel to back the memory with huge pages, which need fewer page faults. Call it before
/// the first write, on memory that will be written all over. It is only a hint, and cannot fail.
void prefer_huge_pages(void* data, size_t bytes);

/// Returns the pages of freed heap memory to the kernel, where the C library can. They cost a page
/// fault each when they are used again.
void release_freed_pages();

/// Owns a block of zeros. A page of it takes real memory only once it is written.
class ZeroPages : NotCopyable {
 public:
  /// Huge pages speed up access all over the block, but make the first few writes slow. Throws
  /// std::bad_alloc if the block cannot be mapped.
  ZeroPages(size_t bytes, bool huge);
  ~ZeroPages();

  /// The block as an array of T.
  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  size_t bytes_;
  void* data_;
};

}  // namespace samestep
