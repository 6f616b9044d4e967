// A checkpoint's contents, and the collective writing and reading of them.
#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "distributed/peers.h"
#include "order/record.h"

namespace samestep {

struct Entries {
  std::map<std::string, std::string> texts;
  std::map<std::string, at::Tensor> tensors;
};

/// Collective. Runs `work` here; if it throws on any rank, all throw that error.
void together(const Peers& peers, std::string_view who, const std::function<void()>& work);

/// Adds the entry "run": the platform, and then the caller's fields.
void write_entries(const std::filesystem::path& path, const Entries& entries, const Record& run);

/// Collective. Every rank reads the file, and all must see the same one.
Entries read_together(const Peers& peers, const std::filesystem::path& path);

/// A warning for each of the platform's and the caller's fields that differs from the saved one.
std::vector<std::string> changed_settings(const Entries& entries, const Record& run);

}  // namespace samestep
