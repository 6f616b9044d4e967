// Reads a folder of traces. The files may be damaged or come from a stranger, so they are checked
// as they are read.
#pragma once

#include <filesystem>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/record.h"

namespace samestep {

/// A summary of one rank's step. Its lines stay on disk until they are compared, so that a long
/// trace need not fit in memory.
struct TracedStep {
  /// The file, and the byte at which the step's lines start.
  std::shared_ptr<const std::filesystem::path> file;
  std::streamoff offset = 0;
  int64_t ranks = 1;
  /// The settings that held in this step.
  std::shared_ptr<const Record> settings;
  /// The names of the buffers, joined by spaces.
  std::shared_ptr<const std::string> names = std::make_shared<const std::string>();
  /// "epoch E, position P" of the step's last batch; empty without a prepared loader.
  std::string last_batch;
  /// The weights before a process's first step; null for its other steps.
  std::shared_ptr<const Record> initial;
  /// A hash of the weights after the step.
  uint64_t weights = 0;
  /// A hash of the step's lines, without those of ops, which name files.
  uint64_t contents = 0;
  /// A sum of hashes of its gradients, weights and buffers, or of the final tensors.
  uint64_t results = 0;
  /// How many batches and values it has, and how many parameters and buffers.
  int64_t events = 0;
  int64_t parameters = 0;
  int64_t buffers = 0;
  /// Whether it has the line "final".
  bool has_final = false;
  /// Whether the step's ops were recorded.
  bool has_ops = false;
  /// Whether this is not a real step, but the lines between the last step and the end of the trace.
  bool epilogue = false;

  /// Reads the step's lines from its file.
  std::vector<Record> lines() const;
};

/// The steps of one process. Lines after the last checksum were left by a kill, and are dropped.
/// Any other damage throws std::invalid_argument. If given, `broke_off` tells whether the process
/// ended within its first step.
std::vector<TracedStep> read_trace_file(const std::filesystem::path& path,
                                        bool* broke_off = nullptr);

/// The index in `steps` at which a run whose first step is `first` starts, or nothing if it is not
/// found. The batch's position is tried first, and then the initial weights. The result is
/// `steps.size()` if that run starts where `steps` end.
std::optional<size_t> find_start(const std::vector<TracedStep>& steps, const TracedStep& first);

/// Each rank's steps, numbered as those of rank 0. A step from which a rank was absent has no file.
using TracedRun = std::map<int64_t, std::vector<TracedStep>>;

/// What a folder of traces holds.
struct TracedFolder {
  /// The runs in the sequence in which they began. A run is one process, or the ranks of a group.
  std::vector<TracedRun> runs;
  /// The processes that made no step, but took batches or recorded values and then ended.
  std::vector<TracedRun> others;
  /// The file of a process that broke off within its first step, if there is one.
  std::filesystem::path broken;
};

/// Reads all files in `folder`. With `join_resumes`, a process that resumes a run continues it, and
/// the steps that it repeats replace the earlier ones. Throws std::invalid_argument if the folder
/// cannot be read, a file is damaged, or rank 0 has no step.
TracedFolder read_traces(const std::filesystem::path& folder, bool join_resumes);

}  // namespace samestep
