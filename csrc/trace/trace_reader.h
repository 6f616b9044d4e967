// Reads a folder of traces. It treats them as data from a stranger.
#pragma once

#include <filesystem>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/record.h"

namespace samestep {

/// What is kept of each step; its lines are read again when they are compared.
struct TracedStep {
  std::shared_ptr<const std::filesystem::path> file;
  std::streamoff offset = 0;
  int64_t ranks = 1;
  std::shared_ptr<const Record> settings;
  /// "epoch E, position P" of the step's last batch; empty without a prepared loader.
  std::string last_batch;
  /// The weights before a process's first step; null for its other steps.
  std::shared_ptr<const Record> initial;
  /// A hash of the weights after the step.
  uint64_t weights = 0;
  bool has_ops = false;
  /// No step, but what came after the last one.
  bool epilogue = false;

  std::vector<Record> lines() const;
};

/// The steps of one process. Lines that a kill left unsealed are dropped; any other damage throws
/// std::invalid_argument.
std::vector<TracedStep> read_trace_file(const std::filesystem::path& path);

/// Where in `steps` a run that begins with `first` takes up: by its batch's position, else by its
/// initial weights. It may be `steps.size()`.
std::optional<size_t> find_start(const std::vector<TracedStep>& steps, const TracedStep& first);

/// Steps by rank, numbered as rank 0's. A rank that was absent from a step has one with no file.
using TracedRun = std::map<int64_t, std::vector<TracedStep>>;

/// Where a run was resumed into the same folder, the later steps replace the earlier.
TracedRun read_traces(const std::filesystem::path& folder);

}  // namespace samestep
