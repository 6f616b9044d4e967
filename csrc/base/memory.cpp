#include "base/memory.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <new>

#include "base/error.h"

namespace samestep {
namespace {

constexpr double kGiB = 1 << 30;

/// The most bytes that one allocation can hope for. What is already in use counts only against
/// the address-space limit.
double memory_limit() {
  const auto page = static_cast<double>(sysconf(_SC_PAGESIZE));
  double limit = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * page;
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    double bytes = 0;
    if (std::ifstream(path) >> bytes) {
      limit = std::min(limit, bytes);
    }
  }
  rlimit address{};
  if (getrlimit(RLIMIT_AS, &address) == 0 && address.rlim_cur != RLIM_INFINITY) {
    double mapped_pages = 0;
    std::ifstream("/proc/self/statm") >> mapped_pages;
    limit = std::min(limit, static_cast<double>(address.rlim_cur) - (mapped_pages * page));
  }
  return limit;
}

}  // namespace

void require_memory(std::string_view who, int64_t count, int64_t item_bytes,
                    std::string_view remedy) {
  const double needed = static_cast<double>(count) * static_cast<double>(item_bytes);
  if (needed < kGiB / 16) {
    return;  // Finding the limit reads several files, which is too slow for every small request.
  }
  const double limit = memory_limit();
  require(needed <= limit,
          "{}: {} items need {:.1f} GiB of memory at once, and this process can have {:.1f}. {}",
          who, count, needed / kGiB, limit / kGiB, remedy);
}

void prefer_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes - (bytes % kHugePage), MADV_HUGEPAGE);
  }
}

void release_freed_pages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

ZeroPages::ZeroPages(size_t bytes, bool huge)
    : bytes_(bytes),
      data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (data_ == MAP_FAILED) {
    throw std::bad_alloc();
  }
  if (huge) {
    prefer_huge_pages(data_, bytes_);
  } else {
    madvise(data_, bytes_, MADV_NOHUGEPAGE);
  }
}

ZeroPages::~ZeroPages() {
  munmap(data_, bytes_);
}

}  // namespace samestep
