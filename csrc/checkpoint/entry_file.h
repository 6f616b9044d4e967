// The container behind checkpoints: named byte strings, a version and a checksum. docs/formats.md
// gives the layout.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/hash.h"

namespace samestep {

struct EntryHead {
  std::string name;
  /// "json", or a tensor's dtype.
  std::string type;
  std::vector<int64_t> shape;
  uint64_t bytes = 0;
};

/// Writes beside `path`, and replaces it only in commit(). Throws FileError.
class EntryWriter {
 public:
  EntryWriter(std::filesystem::path path, uint64_t entries);
  ~EntryWriter();
  EntryWriter(const EntryWriter&) = delete;
  EntryWriter& operator=(const EntryWriter&) = delete;

  void add(const EntryHead& head, const void* data);
  void commit();

 private:
  void lock_partial();
  void put(const void* data, size_t size);
  void put(uint64_t number) { put(&number, sizeof number); }
  void write_out(const void* data, size_t size);
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
  bool owns_partial_ = false;
  std::string buffer_;
  Hasher checksum_;
};

/// Reads each entry into the memory that `room_for` gives, and returns the file's checksum. No head
/// claims more bytes than the file has. Damage throws std::invalid_argument; `room_for` may throw
/// one too, with a reason alone.
uint64_t read_entries(const std::filesystem::path& path,
                      const std::function<void*(const EntryHead&)>& room_for);

}  // namespace samestep
