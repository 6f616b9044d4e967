// Writes one rank's trace, a JSON object a line. docs/formats.md describes the lines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

#include "base/hash.h"
#include "base/record.h"

namespace samestep {

inline constexpr int64_t kTraceVersion = 1;
inline constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

struct TraceFileOptions {
  std::filesystem::path folder;
  int64_t rank = 0;
  int64_t ranks = 1;
  /// The first step whose ops are recorded.
  int64_t ops_from = kNever;
  /// The process exits after this many steps.
  int64_t stop_after = kNever;
};

class TraceFile {
 public:
  /// Takes the first free name of rank-R.0.jsonl, rank-R.1.jsonl, ...
  TraceFile(TraceFileOptions options, const Record& settings);
  ~TraceFile();
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;

  bool wants_ops() const { return step_ >= options_.ops_from; }
  bool at_first_step() const { return step_ == 0; }

  void add(const std::string& line);
  void end_step();
  void end();

 private:
  /// Closes the lines so far with their checksum, and writes them out.
  void seal(Record line);
  void flush();
  [[noreturn]] void stop() const;

  TraceFileOptions options_;
  int descriptor_ = -1;
  int64_t step_ = 0;
  std::string buffer_;
  Hasher checksum_;
};

}  // namespace samestep
