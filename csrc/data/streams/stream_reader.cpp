#include "data/streams/stream_reader.h"

#include <bit>
#include <charconv>

#include "base/error.h"
#include "base/error_text.h"
#include "base/generators.h"
#include "base/record.h"
#include "base/tensor_digest.h"
#include "base/unobserved.h"

namespace samestep {
namespace {

/// The rows by which two readings of an epoch's start are compared.
constexpr int64_t kFirstRows = 8;
constexpr std::string_view kStreamRemedy =
    "Make its shuffle and its augmentation depend on set_epoch() and sample_generator() alone.";

}  // namespace

StreamReader::StreamReader(std::unique_ptr<detail::Stream> stream, std::optional<int64_t> size,
                           int64_t batch_size, int64_t head)
    : stream_(std::move(stream)),
      size_(size),
      batch_size_(batch_size),
      head_size_(static_cast<size_t>(head)) {}

std::optional<int64_t> StreamReader::reach(const Epoch& epoch, int64_t first, int64_t stop) {
  const bool reopens = !is_open_ || epoch != epoch_ || first < first_;
  if (reopens || (!ended_ && end() < stop)) {
    // The stream may draw from the default generator, which is keyed for each row. The caller gets
    // it back as it was.
    const KeyedGenerators borrowed({}, 0);
    // A trace must not depend on how many rows a resume or a replay has read again.
    const at::RecordFunctionGuard unobserved(false);
    try {
      if (reopens) {
        open(epoch);
      }
      while (!ended_ && end() < stop) {
        if (end() < first) {
          drop_before(end());
        }
        read_row();
      }
    } catch (...) {
      is_open_ = false;
      throw;
    }
  }
  require(end() > 0 || !ended_,
          "samestep: the stream has no row in epoch {}. Check its files, and that reset() starts "
          "it again.",
          epoch.second);
  return ended_ ? std::optional(end()) : std::nullopt;
}

void StreamReader::open(const Epoch& epoch) {
  const auto [seed, number] = epoch;
  const bool resets = stream_->info().resets;
  require(resets || size_ || number == 0,
          "samestep: a stream without reset() or size() has a single epoch; got epoch {}. Give it "
          "one of them.",
          number);
  if (resets || !is_open_ || epoch_.first != seed || epoch_.second >= number) {
    spare_.clear();
    begin({seed, resets ? number : 0});
    bool rewound = false;
    call(make_key(key_use("epoch"), seed, epoch_.second, 0),
         [&] { rewound = stream_->rewind(number); });
    require(rewound,
            "samestep: the stream must be read again from its start, for a replay, a load or a "
            "retry, but has no reset() and cannot be copied. Give it a reset().");
  }
  // Without a reset, each epoch follows on from the one before.
  while (epoch_.second < number) {
    while (!ended_) {
      drop_before(end());
      read_row();
    }
    begin({seed, epoch_.second + 1});
  }
}

void StreamReader::begin(const Epoch& epoch) {
  epoch_ = epoch;
  is_open_ = true;
  ended_ = false;
  first_ = 0;
  first_digest_ = 0;
  window_.clear();
  head_.clear();
}

void StreamReader::call(uint64_t key, const std::function<void()>& work) {
  const auto failed = [&](std::string_view what) {
    return DatasetError(text("samestep: reading the stream at epoch {}, row {} failed: {}",
                             epoch_.second, end(), what),
                        epoch_.second, end());
  };
  key_generator(default_generator(at::kCPU), absorb(key, 1));
  try {
    under_key(key, portable_, work);
  } catch (const std::exception& error) {
    std::throw_with_nested(failed(error_text(error)));
  } catch (...) {
    std::throw_with_nested(failed("an exception of unknown type"));
  }
}

void StreamReader::read_row() {
  const detail::StreamInfo info = stream_->info();
  const bool full = !info.resets && size_ && end() == *size_;
  if (spare_.empty() && !full) {
    // The row's transforms run later, under its "sample" key, and must draw other numbers.
    const uint64_t key = make_key(key_use("stream read"), epoch_.first, epoch_.second, end());
    call(key, [&] { std::ranges::move(stream_->read(batch_size_), std::back_inserter(spare_)); });
  }
  ended_ = full || spare_.empty();
  if (!ended_) {
    const detail::Row row = std::move(spare_.front());
    spare_.pop_front();
    window_.push_back(
        {.value = row.value, .digest = digest_row(digest_at(end()), row.text, row.tensors)});
    if (head_.size() < head_size_) {
      head_.push_back(row.value);
    }
  }
  verify();
}

void StreamReader::verify() {
  const Mark here{epoch_, end()};
  for (const auto* marks : {&latest_, &milestones_}) {
    // Once the epoch has ended, any mark further on is one that was missed.
    const auto mark = ended_ ? marks->upper_bound(here) : marks->find(here);
    if (mark != marks->end() && mark->first.first == epoch_ &&
        (ended_ || mark->second != digest_at(end()))) {
      fail(
          "samestep: the stream must give the same rows every time it is read; the first {} of "
          "epoch {} are not those that the run had, so rows would be repeated and lost. Restore "
          "its data. {}",
          mark->first.second, epoch_.second, kStreamRemedy);
    }
  }
  if (std::has_single_bit(static_cast<uint64_t>(end()))) {
    milestones_[here] = digest_at(end());
  }
}

uint64_t StreamReader::digest_at(int64_t position) const {
  return position == first_ ? first_digest_
                            : window_.at(static_cast<size_t>(position - first_ - 1)).digest;
}

void StreamReader::drop_before(int64_t position) {
  first_digest_ = digest_at(position);
  window_.erase(window_.begin(), window_.begin() + (position - first_));
  first_ = position;
}

std::vector<std::shared_ptr<const void>> StreamReader::rows(int64_t position, int64_t count) const {
  std::vector<std::shared_ptr<const void>> values;
  for (int64_t at = position; at < position + count; ++at) {
    values.push_back(at < end() ? window_.at(static_cast<size_t>(at - first_)).value
                                : head_.at(static_cast<size_t>(at % end())));
  }
  return values;
}

uint64_t StreamReader::handed(int64_t first, int64_t stop) {
  latest_ = {{{epoch_, first}, digest_at(first)}, {{epoch_, stop}, digest_at(stop)}};
  drop_before(first);
  return digest_at(stop);
}

uint64_t StreamReader::first_rows(const Epoch& epoch) {
  reach(epoch, 0, kFirstRows);
  return digest_at(std::min(end(), kFirstRows));
}

std::optional<std::string> StreamReader::probe(const Epoch& epoch) try {
  if (!stream_->info().resets) {
    return std::nullopt;
  }
  const uint64_t before = first_rows(epoch);
  is_open_ = false;
  milestones_.clear();
  if (first_rows(epoch) == before) {
    return std::nullopt;
  }
  return text(
      "prepare: the stream gives other rows when epoch {} is read again, so it keeps a counter, "
      "or draws from another generator than sample_generator(). A resumed run would get other "
      "rows. {} Or accept this with .check = false.",
      epoch.second, kStreamRemedy);
} catch (const DatasetError&) {
  // The pass that needs this row will report the error.
  return std::nullopt;
}

std::string StreamReader::place(uint64_t seed, const Cursor& cursor) const {
  const auto mark = latest_.find({{seed, cursor.epoch}, cursor.position});
  return text(R"([{}, "", "", "{}", ""])", cursor.position,
              mark == latest_.end() ? "" : hex(mark->second));
}

std::optional<uint64_t> StreamReader::digest_in(const State& state) try {
  if (state.place.empty() || state.place == "null" || state.position == state.size) {
    return std::nullopt;
  }
  const std::vector<std::string_view> fields = parse_items(state.place);
  require((fields.size() == 3 || fields.size() == 5) &&
              parse_integer<int64_t>(fields[0]) == state.position,
          "its position is {}, and its place is {}", state.position, printable(state.place));
  if (fields.size() == 3 || fields[3] == R"("")") {
    return std::nullopt;
  }
  // The digest is sixteen hexadecimal digits in quotes.
  const std::string_view quoted = fields[3];
  uint64_t digest = 0;
  require(quoted.size() == 18 &&
              std::from_chars(&quoted[1], &quoted[17], digest, 16).ptr == &quoted[17],
          "its digest is {}", printable(quoted));
  return digest;
} catch (const std::invalid_argument& reason) {
  fail("load_state_dict: the state is damaged: {}. Load a state as state_dict() gave it.",
       reason.what());
}

void StreamReader::use_kernels(bool portable) {
  if (std::exchange(portable_, portable) != portable) {
    is_open_ = false;
    milestones_.clear();
    latest_.clear();
  }
}

void StreamReader::expect(const State& state) {
  latest_.clear();
  if (const auto digest = digest_in(state)) {
    const Epoch epoch{state.seed, state.epoch};
    latest_[{epoch, state.position}] = *digest;
    // A mark is checked when reading gets to it. If reading is already past, it must start again.
    const bool passed = is_open_ && epoch == epoch_ && state.position <= end();
    if (passed && (state.position < first_ || digest_at(state.position) != *digest)) {
      is_open_ = false;
    }
  }
}

}  // namespace samestep
