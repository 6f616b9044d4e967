#include "determinism/trace/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "base/error.h"

namespace samestep {

TraceFile::TraceFile(TraceFileOptions options, const Record& settings)
    : options_(std::move(options)) {
  std::error_code ignored;  // If the folder cannot be made, open() fails below and says why.
  std::filesystem::create_directories(options_.folder, ignored);
  for (int start = 0; descriptor_ < 0; ++start) {
    const auto path = options_.folder / text("rank-{}.{}.jsonl", options_.rank, start);
    descriptor_ = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0 && errno != EEXIST) {
      const std::string reason = std::strerror(errno);
      fail("trace: cannot write {}: {}. Choose another folder.", printable(path.string()), reason);
    }
  }
  // The lock tells `samestep check` that this process is still running. Nothing else depends on it.
  flock(descriptor_, LOCK_SH | LOCK_NB);
  Record header;
  header.add("kind", "header").add("version", kTraceVersion).add("samestep", SAMESTEP_VERSION);
  header.add("rank", options_.rank).add("ranks", options_.ranks);
  header.add("level", options_.ops_from == kNever ? "step" : "op");
  for (const Record::Field& field : settings.fields()) {
    header.add(field.name, field.value);
  }
  add(header.json());
  flush();
}

TraceFile::~TraceFile() {
  close(descriptor_);
}

void TraceFile::add(const std::string& line) {
  checksum_.update(line.data(), line.size());
  buffer_.append(line).push_back('\n');
  // The first line after the header is written at once, to show that a process which dies in its
  // first step had begun to train.
  if (++lines_ == 2 || buffer_.size() > (1 << 20)) {
    flush();
  }
}

void TraceFile::end_step() {
  seal(Record().add("kind", "step").add("step", step_));
  if (++step_ == options_.stop_after) {
    end();
    stop();
  }
}

void TraceFile::end() {
  seal(Record().add("kind", "end").add("step", step_));
}

void TraceFile::seal(Record line) {
  line.add("ops", wants_ops() ? 1 : 0).add("checksum", hex(std::exchange(checksum_, {}).value()));
  buffer_.append(line.json()).push_back('\n');
  flush();
}

void TraceFile::flush() {
  while (!buffer_.empty()) {
    const ssize_t written = write(descriptor_, buffer_.data(), buffer_.size());
    if (written < 0 && errno != EINTR) {
      const std::string reason = std::strerror(errno);
      fail<std::runtime_error>("trace: cannot write to {}: {}. Free some space there.",
                               printable(options_.folder.string()), reason);
    }
    buffer_.erase(0, static_cast<size_t>(std::max<ssize_t>(written, 0)));
  }
}

void TraceFile::stop() const {
  // A rank that left at once would break the last collective of a slower one. So each rank makes a
  // marker file, and waits for those of the others. A command may stop several trainers in turn, so
  // each adds a byte to it.
  const auto marker = [&](int64_t rank) { return options_.folder / text("stopped-{}", rank); };
  const auto stops = [&](int64_t rank) {
    std::error_code missing;
    const auto size = std::filesystem::file_size(marker(rank), missing);
    return missing ? 0 : size;
  };
  if (options_.ranks > 1) {
    std::ofstream(marker(options_.rank), std::ios::app).put('.');
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  for (int64_t rank = 0; rank < options_.ranks; ++rank) {
    while (stops(rank) < stops(options_.rank) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
  std::fflush(nullptr);  // NOLINT(cert-err33-c)
  _exit(0);
}

}  // namespace samestep
