#include "determinism/trace/digest_cache.h"

#include "base/hash.h"
#include "base/tensor_digest.h"

namespace samestep {

std::optional<DigestCache::Signs> DigestCache::signs_of(const at::Tensor& tensor) {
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

uint64_t DigestCache::remember(const at::Tensor& tensor, const Signs& signs) {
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

uint64_t DigestCache::of_result(const at::Tensor& tensor, bool keep) {
  const std::optional<Signs> signs = keep ? signs_of(tensor) : std::nullopt;
  return signs ? remember(tensor, *signs) : digest_as_stored(tensor);
}

uint64_t DigestCache::of_input(const at::Tensor& tensor) {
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

void DigestCache::forget(const at::Tensor& tensor) {
  if (is_dense(tensor)) {
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) {
      return entry.storage._unsafe_get_target() == storage || entry.storage.expired();
    });
  }
}

void DigestCache::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace samestep
