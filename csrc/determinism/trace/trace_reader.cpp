#include "determinism/trace/trace_reader.h"

#include <algorithm>
#include <fstream>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/lists.h"
#include "determinism/trace/trace_file.h"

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

int64_t count_digests(const Record& line) {
  const std::string& digests = line.get("digests");
  return digests.empty() ? 0 : std::ranges::count(digests, ' ') + 1;
}

/// Adds what a line other than the header tells to the summary of its step.
void summarize(const Record& line, TracedStep& step) {
  const std::string& kind = line.get("kind");
  if (kind == "settings") {
    step.settings = std::make_shared<const Record>(line);
  } else if (kind == "initial") {
    step.initial = std::make_shared<const Record>(line);
  } else if (kind == "names") {
    step.names = std::make_shared<const std::string>(line.get("buffers"));
  } else if (kind == "weights") {
    step.weights = hash_text(line.get("digests"));
    step.parameters = count_digests(line);
  } else if (kind == "buffers") {
    step.buffers = count_digests(line);
  } else if (kind == "batch" && line.has("epoch")) {
    step.last_batch =
        text("epoch {}, position {}", line.integer("epoch"), line.integer("position"));
  }
  // These are sums, so that they do not depend on which process has made which step.
  if (kind == "gradients" || kind == "weights" || kind == "buffers") {
    step.results += hash_text(line.json());
  } else if (kind == "final") {
    for (const std::string& digest : words_of(line.get("digests"))) {
      step.results += hash_text(digest);
    }
  }
  step.has_final = step.has_final || kind == "final";
  step.events += kind == "batch" || kind == "value" ? 1 : 0;
  step.contents = kind == "op" ? step.contents : absorb(step.contents, hash_text(line.json()));
}

/// Does the work of read_trace_file(). If it throws, `number` is that of the line at fault.
std::vector<TracedStep> read_steps(const std::filesystem::path& path, int64_t& number,
                                   bool* broke_off) {
  std::vector<TracedStep> steps;
  bool began = false;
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
    } else if (!is_seal(*line)) {
      summarize(*line, step);
      began = began || (kind != "op" && kind != "collective");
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
    step.contents = step.results = 0;
    step.events = 0;
  }
  require(steps.empty() || !steps.back().epilogue || checksum.value() == Hasher().value(),
          "lines follow its end");
  if (broke_off != nullptr) {
    *broke_off = began && steps.empty();
  }
  return steps;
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

/// Whether the process whose steps are `more` goes on with a run whose rank 0 has these `steps`.
bool resumes(const std::vector<TracedStep>& steps, const std::vector<TracedStep>& more) {
  const auto start = find_start(steps, more.front());
  // After a run that broke off, steps with positions that are found nowhere in it follow an
  // untraced stretch.
  if (!steps.back().epilogue) {
    return start || !more.front().last_batch.empty();
  }
  // After a run that has ended, the same positions may be those of another model, so the weights
  // must match.
  const uint64_t weights =
      more.front().initial ? hash_text(more.front().initial->get("digests")) : 0;
  return std::ranges::any_of(
      std::span(steps).first(std::min(start.value_or(steps.size()), steps.size())),
      [&](const TracedStep& step) { return step.weights == weights; });
}

/// Puts a process's steps at index `start` of its rank's, in place of any from there on.
void splice(std::vector<TracedStep>& steps, size_t start, const std::vector<TracedStep>& more) {
  std::erase_if(steps, [](const TracedStep& step) { return step.epilogue; });
  steps.resize(start);
  steps.insert(steps.end(), more.begin(), more.end());
}

/// A process of rank 0, whose peers on the other ranks are still to be found.
struct Leader {
  int64_t ranks = 1;
  /// Its run, and the index in that at which it starts.
  size_t run = 0;
  size_t start = 0;
};

/// Adds a process of rank 0 to the folder's runs.
Leader add_leader(std::vector<TracedRun>& runs, const std::vector<TracedStep>& more,
                  bool join_resumes) {
  size_t start = 0;
  if (join_resumes && !runs.empty() && resumes(runs.back().at(0), more)) {
    const std::vector<TracedStep>& steps = runs.back().at(0);
    start =
        find_start(steps, more.front()).value_or(steps.size() - (steps.back().epilogue ? 1 : 0));
    // The other ranks' steps from there on are void too, even if those ranks do not come back.
    for (auto& [rank, own] : runs.back()) {
      own.resize(std::min(own.size(), rank == 0 ? own.size() : start));
    }
  } else {
    runs.emplace_back();
  }
  splice(runs.back()[0], start, more);
  return {.ranks = more.front().ranks, .run = runs.size() - 1, .start = start};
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

std::vector<TracedStep> read_trace_file(const std::filesystem::path& path, bool* broke_off) {
  int64_t number = 0;
  try {
    return read_steps(path, number, broke_off);
  } catch (const std::invalid_argument& reason) {
    fail("{} is damaged at line {}: {}", printable(path.string()), number, reason.what());
  }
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

TracedFolder read_traces(const std::filesystem::path& folder, bool join_resumes) {
  TracedFolder all;
  std::vector<Leader> leaders;
  for (const auto& [rank, files] : list_files(folder)) {
    auto leader = leaders.begin();
    for (const auto& [number, path] : files) {
      bool broke_off = false;
      std::vector<TracedStep> more = read_trace_file(path, &broke_off);
      all.broken = broke_off ? path : all.broken;
      if (more.empty() || more.front().epilogue) {
        if (!more.empty() && more.front().events > 0) {
          more.front().ranks = 1;
          all.others.push_back({{0, more}});
        }
        continue;
      }
      // Release 0.1.0 wrote no end when `check --steps` stopped a run, only an empty marker.
      if (std::error_code missing;
          !more.back().epilogue &&
          std::filesystem::file_size(folder / text("stopped-{}", rank), missing) == 0) {
        more.push_back(more.back());
        more.back().epilogue = true;
        more.back().offset = static_cast<std::streamoff>(std::filesystem::file_size(path, missing));
      }
      if (rank == 0) {
        leaders.push_back(add_leader(all.runs, more, join_resumes));
        continue;
      }
      // A rank's processes began in the same sequence as their leaders. But a kill in the first
      // step may have left a leader without this peer, so where a run resumes, the start must match
      // too.
      const auto fits = [&](const Leader& one) { return one.ranks == more.front().ranks; };
      auto own = std::find_if(leader, leaders.end(), [&](const Leader& one) {
        return fits(one) && find_start(all.runs[one.run].at(0), more.front()) == one.start;
      });
      if (!join_resumes || own == leaders.end()) {
        own = std::find_if(leader, leaders.end(), fits);
      }
      require(own != leaders.end() || join_resumes || leaders.empty(),
              "{} has no trace of rank 0 to go with it", printable(path.string()));
      if (own != leaders.end()) {
        splice(all.runs[own->run][rank], own->start, more);
        leader = own + 1;
      }
    }
  }
  require(!all.runs.empty(), "{} holds no traced step of rank 0", printable(folder.string()));
  return all;
}

}  // namespace samestep
