// Writes one rank's trace, a JSON object a line. docs/formats.md describes the lines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

#include "base/hash.h"
#include "base/lifetime.h"
#include "base/record.h"

namespace samestep {

inline constexpr int64_t kTraceVersion = 1;
/// A step number that no run reaches.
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

/// The file of one process. It is not thread-safe, so the recorder locks around it. A write that
/// fails throws std::runtime_error.
class TraceFile : NotCopyable {
 public:
  /// Makes the file, and writes its header with `settings`. It takes the first free name of
  /// rank-R.0.jsonl, rank-R.1.jsonl and so on, so a resumed run overwrites nothing. Throws
  /// std::invalid_argument if the file cannot be made.
  TraceFile(TraceFileOptions options, const Record& settings);
  ~TraceFile();

  bool wants_ops() const { return step_ >= options_.ops_from; }
  bool at_first_step() const { return step_ == 0; }

  /// Appends a line of JSON, given without its newline.
  void add(const std::string& line);
  /// Ends the step and writes it out, so that it survives a kill. After `stop_after` steps, this
  /// ends the process.
  void end_step();
  /// Ends the trace, and writes out what came after the last step.
  void end();

 private:
  /// Appends `line` with the checksum of all lines since the last seal, and writes them out.
  void seal(Record line);
  void flush();
  /// Exits the process with status 0, once all ranks have come this far or a minute has passed.
  [[noreturn]] void stop() const;

  TraceFileOptions options_;
  int descriptor_ = -1;
  int64_t step_ = 0;
  int64_t lines_ = 0;
  std::string buffer_;
  Hasher checksum_;
};

}  // namespace samestep
