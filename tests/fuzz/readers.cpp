// A libFuzzer target for the readers that this project wrote. SAMESTEP_FUZZ names one. Each may
// refuse its input with the errors that it documents, and must do nothing else.
#include <samestep/determinism/trace/trace_diff.h>
#include <samestep/order/state.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include <samestep/data/text/packing.h>
#include "base/error.h"
#include "base/hash.h"
#include "base/record.h"
#include "data/text/token_formats.h"
#include "data/text/token_layout.h"
#include "idx.h"
#include "order/live_order.h"
#include "train/checkpoint/entry_file.h"

namespace {

using namespace samestep;

std::filesystem::path scratch(const std::string& name, std::string_view contents) {
  const auto path =
      std::filesystem::temp_directory_path() / ("fuzz-" + std::to_string(getpid())) / name;
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

void state(std::string_view input) {
  const State parsed = State::from_json(input);
  if (State::from_json(parsed.to_json()) != parsed) {
    std::abort();
  }
  LiveOrder order(mixture_order(std::vector<int64_t>{12, 9, 5}, std::vector<double>{2, 1}, 23,
                                std::vector<int64_t>{8, 9}));
  order.follow(History::parse(parsed.changes));
  if (std::ranges::max(order.read(parsed.seed, 0, 0, 69, /*across=*/true)) >= 26) {
    std::abort();
  }
}

/// Takes JSON apart as the reader of Python's optimizers does.
// NOLINTNEXTLINE(misc-no-recursion)
void nested(std::string_view input, int levels = 8) {
  if (levels > 0 && input.starts_with('[')) {
    for (const std::string_view item : parse_items(input)) {
      nested(item, levels - 1);
    }
  } else if (levels > 0 && input.starts_with('{')) {
    const Record outer = Record::parse(input, /*nested=*/true);
    for (const auto& field : outer.fields()) {
      nested(field.value, levels - 1);
    }
  }
}

/// Reads every document, and packs them, as TokenFiles and Packed do.
void read_all(const TokenLayout& layout) {
  const PackingPlan plan(layout.documents(), [&](int64_t d) { return layout.start(d); }, 7);
  std::array<int64_t, 7> row{};
  for (int64_t i = 0; i < plan.rows(); ++i) {
    for (const Segment& piece : plan.row(i)) {
      if (piece.offset >= 0 && piece.offset + piece.length <= layout.length(piece.document)) {
        layout.copy(layout.start(piece.document) + piece.offset, piece.length, row.data());
      }
    }
  }
}

/// The first byte gives the size of the .bin. The rest is the index.
void megatron(std::string_view input) {
  const std::vector<char> data(input.empty() ? 0 : static_cast<uint8_t>(input[0]));
  read_all(TokenLayout::megatron(input.substr(input.empty() ? 0 : 1), {data.data(), data.size()}));
}

void checkpoint(std::string_view input) {
  std::string room;
  const EntryFile file(scratch("checkpoint", input), [&](const EntryHead& head) {
    room.resize(head.bytes);
    return room.data();
  });
}

/// With true checksums, so that changed lines get past the reader and into the comparison.
std::string resealed(std::string_view input) {
  std::istringstream lines{std::string(input)};
  std::string out;
  Hasher checksum;
  for (std::string line; std::getline(lines, line);) {
    const Record record = Record::parse(line);
    const std::string json = record.json();
    if (!record.has("checksum")) {
      checksum.update(json.data(), json.size());
      out += json + '\n';
      continue;
    }
    Record seal;
    seal.add("kind", record.get("kind"))
        .add("step", record.get("step"))
        .add("ops", record.get("ops"));
    out += seal.add("checksum", hex(checksum.value())).json() + '\n';
    checksum = {};
  }
  return out;
}

void trace(std::string_view input) {
  const auto compare = [](std::string_view contents) {
    const auto folder = scratch("trace/rank-0.0.jsonl", contents).parent_path();
    for (const Verdict& verdict : {compare_traces(folder, "tests/data/v1/trace"),
                                   compare_traces("tests/data/v1/trace", folder, true)}) {
      for (const std::string& shown :
           {verdict.summary, verdict.op, verdict.shapes, verdict.phase, verdict.source}) {
        if (printable(shown) != shown) {
          std::abort();
        }
      }
    }
  };
  compare(input);
  compare(resealed(input));
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const char* const chosen = std::getenv("SAMESTEP_FUZZ");
  const std::string_view reader = chosen == nullptr ? "state" : chosen;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  try {
    if (reader == "state") {
      state(input);
    } else if (reader == "nested") {
      nested(input);
    } else if (reader == "checkpoint") {
      checkpoint(input);
    } else if (reader == "trace") {
      trace(input);
    } else if (reader == "megatron") {
      megatron(input);
    } else if (reader == "npy") {
      TokenLayout layout =
          (format_of(input) == TokenFormat::LlmC ? TokenLayout::llm_c : TokenLayout::npy)(input);
      if (size % 2 == 0 && !layout.has_documents()) {
        layout.split_after(0);
      }
      read_all(layout);
    } else {
      read_idx(scratch("idx", input), 1 + (size % 3));
    }
  } catch (const std::invalid_argument&) {
    return 0;
  } catch (const std::runtime_error&) {
    if (reader != "idx") {
      throw;
    }
  }
  return 0;
}
