#include "trace/trace_reader.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "trace/trace_file.h"

namespace samestep {
namespace {

/// Whether the line ends a step or the trace, and so carries a checksum.
bool is_seal(const Record& line) {
  return line.get("kind") == "step" || line.get("kind") == "end";
}

/// The next line that is not blank, or nothing at the end of the file. `number` counts the lines
/// read. A malformed last line without a newline was cut short by a kill, and counts as the end.
std::optional<Record> next_line(std::istream& in, int64_t& number) {
  for (std::string line; std::getline(in, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) {
      continue;
    }
    try {
      return Record::parse(line);
    } catch (const std::invalid_argument&) {
      if (!in.eof()) {
        throw;
      }
    }
  }
  return std::nullopt;
}

/// Appends the file's steps to `steps`. If it throws, `number` is that of the line at fault.
void read_steps(const std::filesystem::path& path, int64_t& number,
                std::vector<TracedStep>& steps) {
  std::ifstream in(path, std::ios::binary);
  require(in.is_open(), "it cannot be opened");
  TracedStep step;
  step.file = std::make_shared<const std::filesystem::path>(path);
  Hasher checksum;
  while (const auto line = next_line(in, number)) {
    const std::string& kind = line->get("kind");
    if (!step.settings) {
      require(kind == "header", "it starts with no header");
      require(line->integer("version") == kTraceVersion,
              "it has version {}, and this samestep reads version {}; upgrade samestep",
              line->integer("version"), kTraceVersion);
      step.ranks = line->integer("ranks");
      require(step.ranks >= 1 && step.ranks <= (1 << 20), "it has {} ranks", step.ranks);
      step.settings = std::make_shared<const Record>();
    } else if (kind == "settings") {
      step.settings = std::make_shared<const Record>(*line);
    } else if (kind == "initial") {
      step.initial = std::make_shared<const Record>(*line);
    } else if (kind == "weights") {
      step.weights = hash_text(line->get("digests"));
    } else if (kind == "batch" && line->has("epoch")) {
      step.last_batch =
          text("epoch {}, position {}", line->integer("epoch"), line->integer("position"));
    }
    if (!is_seal(*line)) {
      // The line is written anew for the checksum, so that a change of white space does no harm.
      const std::string json = line->json();
      checksum.update(json.data(), json.size());
      continue;
    }
    require(line->get("checksum") == hex(std::exchange(checksum, {}).value()),
            "the checksum of its step is wrong");
    require(line->integer("step") == std::ssize(steps), "step {} is missing", steps.size());
    step.has_ops = line->integer("ops") != 0;
    step.epilogue = kind == "end";
    steps.push_back(step);
    step.offset = in.tellg();
    step.last_batch.clear();
    step.initial.reset();
  }
}

using Files = std::map<int64_t, std::map<int64_t, std::filesystem::path>>;

/// The folder's trace files by rank, and then by how often that rank had been started before.
Files list_files(const std::filesystem::path& folder) {
  Files files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string stem = entry.path().stem().string();
    const size_t dot = stem.find('.');
    if (stem.starts_with("rank-") && dot != std::string::npos &&
        entry.path().extension() == ".jsonl") {
      const auto rank = parse_integer<int64_t>(std::string_view(stem).substr(5, dot - 5));
      const auto start = parse_integer<int64_t>(std::string_view(stem).substr(dot + 1));
      if (rank && start) {
        files[*rank][*start] = entry.path();
      }
    }
  }
  require(!error, "{} cannot be read: {}", printable(folder.string()), error.message());
  return files;
}

}  // namespace

std::vector<Record> TracedStep::lines() const {
  std::ifstream in(*file, std::ios::binary);
  in.seekg(offset);
  std::vector<Record> out;
  int64_t number = 0;
  for (auto line = next_line(in, number); line && !is_seal(*line); line = next_line(in, number)) {
    out.push_back(std::move(*line));
  }
  return out;
}

std::vector<TracedStep> read_trace_file(const std::filesystem::path& path) {
  std::vector<TracedStep> steps;
  int64_t number = 0;
  try {
    read_steps(path, number, steps);
  } catch (const std::invalid_argument& reason) {
    fail("{} is damaged at line {}: {}", printable(path.string()), number, reason.what());
  }
  return steps;
}

std::optional<size_t> find_start(const std::vector<TracedStep>& steps, const TracedStep& first) {
  for (size_t i = 0; !first.last_batch.empty() && i < steps.size(); ++i) {
    if (steps[i].last_batch == first.last_batch && !steps[i].epilogue) {
      return i;
    }
  }
  if (!first.initial || steps.empty()) {
    return std::nullopt;
  }
  const std::string& weights = first.initial->get("digests");
  if (steps[0].initial && steps[0].initial->get("digests") == weights) {
    return first.last_batch == steps[0].last_batch ? std::optional<size_t>(0) : std::nullopt;
  }
  // A resumed run starts after the step that left the weights with which it begins.
  const auto before = std::ranges::find_if(steps, [hash = hash_text(weights)](const auto& step) {
    return step.weights == hash && !step.epilogue;
  });
  return before == steps.end() ? std::nullopt : std::optional(before - steps.begin() + 1);
}

TracedRun read_traces(const std::filesystem::path& folder) {
  TracedRun run;
  for (const auto& [rank, files] : list_files(folder)) {
    for (const auto& [number, path] : files) {
      const std::vector<TracedStep> more = read_trace_file(path);
      if (more.empty() || more.front().epilogue) {
        continue;
      }
      std::vector<TracedStep>& steps = run[rank];
      std::erase_if(steps, [](const TracedStep& step) { return step.epilogue; });
      // A rank may join only when a run resumes, so its start is looked up in rank 0's steps. If it
      // is not found there, steps with positions are appended. Steps without are taken to be a
      // fresh run, and replace all earlier ones.
      const auto start = find_start(run[0], more.front());
      const bool rerun_without_loader = more.front().last_batch.empty();
      steps.resize(start.value_or(rerun_without_loader ? 0 : steps.size()));
      steps.insert(steps.end(), more.begin(), more.end());
    }
  }
  require(!run[0].empty(), "{} holds no traced step of rank 0", printable(folder.string()));
  return run;
}

}  // namespace samestep
