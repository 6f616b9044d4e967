// Spares an op-level trace from hashing an op's result again for each op that takes it.
//
// A trace's verdict rests on the results, which are always hashed. The inputs only decide who is
// blamed: the op, or whatever wrote to its input. So a stale digest could blame the wrong one, and
// an entry is used only while there is no sign of a write.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <vector>

#include "base/hash.h"
#include "base/tensor_digest.h"

namespace samestep {

/// The hashes of large CPU tensors, one for each storage. It is thread-safe.
class DigestCache {
 public:
  /// Returns digest_as_stored(). With `keep`, it remembers the hash of the tensor's bytes.
  uint64_t of_result(const at::Tensor& tensor, bool keep) {
    const std::optional<Signs> signs = keep ? signs_of(tensor) : std::nullopt;
    return signs ? remember(tensor, *signs) : digest_as_stored(tensor);
  }

  /// Returns the same, from memory if these bytes were hashed and seem untouched since.
  uint64_t of_input(const at::Tensor& tensor) {
    const std::optional<Signs> signs = signs_of(tensor);
    if (!signs) {
      return digest_as_stored(tensor);
    }
    {
      const std::scoped_lock lock(mutex_);
      const auto entry = std::ranges::find_if(entries_, [&](const Entry& one) {
        return one.storage._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl() &&
               one.signs == signs;
      });
      if (entry != entries_.end()) {
        return digest_from(entry->hash, tensor);
      }
    }
    return remember(tensor, *signs);
  }

  /// Tells that an op is about to write to the tensor's storage.
  void forget(const at::Tensor& tensor) {
    if (is_dense(tensor)) {
      const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
      const std::scoped_lock lock(mutex_);
      std::erase_if(entries_, [&](const Entry& entry) {
        return entry.storage._unsafe_get_target() == storage || entry.storage.expired();
      });
    }
  }

  /// Tells that something may write to any memory.
  void clear() {
    const std::scoped_lock lock(mutex_);
    entries_.clear();
  }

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
  static std::optional<Signs> signs_of(const at::Tensor& tensor) {
    // A smaller tensor is hashed about as fast as it is looked up.
    constexpr size_t kLeastBytes = size_t{1} << 16;
    constexpr size_t kSamples = 16;
    // A storage that NumPy or another process shares cannot be resized, and may change at any time.
    if (!fills_host_memory(tensor) || tensor.nbytes() < kLeastBytes || tensor.is_inference() ||
        !tensor.storage().resizable()) {
      return std::nullopt;
    }
    Signs signs{.data = tensor.const_data_ptr(),
                .size = tensor.nbytes(),
                .version = static_cast<uint32_t>(tensor._version())};
    for (size_t i = 0; i < kSamples; ++i) {
      const char* stretch =
          static_cast<const char*>(signs.data) + (i * (signs.size - 64) / (kSamples - 1));
      signs.sample += sum_words(stretch, 8, 8 * i);
    }
    return signs;
  }

  /// Hashes the tensor, remembers that, and returns its digest.
  uint64_t remember(const at::Tensor& tensor, const Signs& signs) {
    constexpr size_t kMostEntries = 512;
    const uint64_t hash = hash_bytes(signs.data, signs.size);
    forget(tensor);
    const std::scoped_lock lock(mutex_);
    entries_.reserve(kMostEntries);
    if (entries_.size() == kMostEntries) {
      entries_.erase(entries_.begin(), entries_.begin() + (kMostEntries / 4));
    }
    entries_.push_back(
        {.storage = tensor.storage().getWeakStorageImpl(), .signs = signs, .hash = hash});
    return digest_from(hash, tensor);
  }

  std::mutex mutex_;
  /// The oldest first. It is one block of memory: small allocations that outlive a step would split
  /// the blocks that its tensors have freed, and the heap would grow with every step.
  std::vector<Entry> entries_;
};

}  // namespace samestep
