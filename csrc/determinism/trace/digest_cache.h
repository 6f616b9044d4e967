// Spares an op-level trace from hashing an op's result again for each op that takes it.
//
// A trace's verdict rests on the results, which are always hashed. The inputs only decide who is
// blamed: the op, or whatever wrote to its input. So a stale digest could blame the wrong one, and
// an entry is used only while there is no sign of a write.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <vector>

namespace samestep {

/// The hashes of large CPU tensors, one for each storage. It is thread-safe.
class DigestCache {
 public:
  /// Returns digest_as_stored(). With `keep`, it remembers the hash of the tensor's bytes.
  uint64_t of_result(const at::Tensor& tensor, bool keep);
  /// Returns the same, from memory if these bytes were hashed and seem untouched since.
  uint64_t of_input(const at::Tensor& tensor);

  /// Tells that an op is about to write to the tensor's storage.
  void forget(const at::Tensor& tensor);
  /// Tells that something may write to any memory.
  void clear();

 private:
  /// What must stay the same: the bytes' address and number, the tensor's version, and a hash of a
  /// few of the bytes, which shows most writes through a raw pointer.
  struct Signs {
    const void* data = nullptr;
    size_t size = 0;
    uint32_t version = 0;
    uint64_t sample = 0;

    bool operator==(const Signs&) const = default;
  };
  struct Entry {
    /// It keeps another storage from getting this one's address, but does not keep its data alive.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Signs signs;
    uint64_t hash = 0;
  };

  /// Returns nothing for a tensor that is never remembered.
  static std::optional<Signs> signs_of(const at::Tensor& tensor);

  /// Hashes the tensor, remembers that, and returns its digest.
  uint64_t remember(const at::Tensor& tensor, const Signs& signs);

  std::mutex mutex_;
  /// The oldest first. It is one block of memory: small allocations that outlive a step would split
  /// the blocks that its tensors have freed, and the heap would grow with every step.
  std::vector<Entry> entries_;
};

}  // namespace samestep
