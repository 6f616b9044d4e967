#include "idx.h"

#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>

#ifdef WITH_ZLIB
#include <zlib.h>
#endif

namespace {

/// Reads up to `wanted` bytes. Memory grows with what the file holds, not with what it claims.
template <typename File>
std::vector<uint8_t> read_bytes(File* file, size_t wanted) {
  std::vector<uint8_t> bytes;
  for (size_t got = 1; got > 0 && bytes.size() < wanted;) {
    const size_t held = bytes.size();
    bytes.resize(std::min(wanted, held + (size_t{1} << 20)));
#ifdef WITH_ZLIB
    got = gzfread(bytes.data() + held, 1, bytes.size() - held, file);
#else
    got = std::fread(bytes.data() + held, 1, bytes.size() - held, file);
#endif
    bytes.resize(held + got);
  }
  return bytes;
}

}  // namespace

Idx read_idx(std::filesystem::path path, size_t dimensions) {
  if (!std::filesystem::exists(path) && std::filesystem::exists(path.string() + ".gz")) {
    path += ".gz";
  }
  const auto require = [&](bool condition, const std::string& problem) {
    if (!condition) {
      throw std::runtime_error("read_idx: " + path.string() + " " + problem);
    }
  };
#ifdef WITH_ZLIB
  const std::shared_ptr<gzFile_s> file(gzopen(path.c_str(), "rb"), gzclose);
#else
  require(path.extension() != ".gz", "needs zlib. Install zlib1g-dev and rebuild, or gunzip it.");
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
#endif
  require(file != nullptr, "cannot be opened, with or without .gz. Check the data folder.");
  const std::vector<uint8_t> header = read_bytes(file.get(), 4 + (4 * dimensions));
  require(
      header.size() == 4 + (4 * dimensions) && header[0] == 0 && header[1] == 0 && header[2] == 8 &&
          header[3] == dimensions,
      "is no IDX file of bytes in " + std::to_string(dimensions) + " dimensions. Fetch it again.");
  Idx idx;
  size_t total = 1;
  for (size_t at = 4; at < header.size(); at += 4) {
    size_t size = 0;
    for (size_t i = at; i < at + 4; ++i) {
      size = (size << 8) | header[i];
    }
    require(size > 0 && size <= (size_t{1} << 34) / total,
            "claims no bytes, or over 16 GiB. Fetch it again.");
    total *= size;
    idx.shape.push_back(static_cast<int64_t>(size));
  }
  idx.bytes = read_bytes(file.get(), total + 1);
  bool whole = idx.bytes.size() == total;
#ifdef WITH_ZLIB
  int status = Z_OK;
  gzerror(file.get(), &status);
  whole = whole && status == Z_OK;
#endif
  require(whole, "is cut off or damaged: it should hold " + std::to_string(total) +
                     " bytes. Fetch it again.");
  return idx;
}
