// Large tables: refusing those that cannot fit, and zeroed pages that cost nothing until touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace samestep {

/// Throws unless `count` items of `item_bytes` fit the machine, its cgroup and the address limit.
void require_memory(std::string_view who, int64_t count, int64_t item_bytes,
                    std::string_view remedy);

/// Asks for huge pages under untouched memory that is about to be written all over.
void prefer_huge_pages(void* data, size_t bytes);

class ZeroPages {
 public:
  /// Huge pages speed up access all over the table, but make the first few touches slow.
  ZeroPages(size_t bytes, bool huge);
  ~ZeroPages();
  ZeroPages(const ZeroPages&) = delete;
  ZeroPages& operator=(const ZeroPages&) = delete;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  size_t bytes_;
  void* data_;
};

}  // namespace samestep
