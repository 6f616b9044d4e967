// Reads the IDX format of MNIST and Fashion-MNIST.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

struct Idx {
  std::vector<int64_t> shape;
  std::vector<uint8_t> bytes;
};

/// Reads `path`, or else `path`.gz. Throws std::runtime_error unless it is a whole array of bytes
/// with so many dimensions.
Idx read_idx(std::filesystem::path path, size_t dimensions);
