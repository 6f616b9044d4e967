#include "order/samples.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/lists.h"
#include "order/mixture_order.h"

namespace samestep {
namespace {

/// Eight hexadecimal digits are enough to tell data apart by accident, and keep a state short.
std::string short_hex(uint64_t value) {
  return hex(value).substr(0, 8);
}

}  // namespace

std::vector<int64_t> sampled_indices(const Order& order) {
  constexpr size_t kMostSources = 16;
  std::vector<int64_t> indices;
  const auto sources = first_sources(order);
  for (size_t i = 0; i < std::min(sources.size(), kMostSources); ++i) {
    const auto [start, size] = sources[i * sources.size() / std::min(sources.size(), kMostSources)];
    if (size > 0) {
      indices.insert(indices.end(), {start, start + size - 1});
    }
  }
  if (const int64_t last = order.info().dataset_size - 1; sources.empty() && last >= 0) {
    indices = {0, last / 3, last - (last / 3), last};
  }
  indices.erase(std::ranges::unique(indices).begin(), indices.end());
  return indices;
}

std::string samples_text(std::string_view language, std::string_view machine,
                         const std::vector<SampleDigests>& samples) {
  std::string words;
  bool any = false;
  for (const auto& [label, first, second] : samples) {
    const bool known = first && first == second;
    words += known ? text(" {}:{}", short_hex(hash_text(label)), short_hex(*first)) : " -";
    any = any || known;
  }
  return any ? text("{} {}{}", language, short_hex(hash_text(machine)), words) : "";
}

SampleDifference difference_of(const std::string& first, const std::string& second) {
  const std::vector<std::string> theirs = words_of(first);
  const std::vector<std::string> ours = words_of(second);
  // The languages build their samples with different code, and digest them differently.
  if (theirs.empty() || ours.empty() || theirs[0] != ours[0]) {
    return {};
  }
  SampleDifference found;
  for (size_t i = 2; i < std::min(theirs.size(), ours.size()); ++i) {
    const size_t colon = ours[i].find(':');
    if (colon != std::string::npos && theirs[i].starts_with(ours[i].substr(0, colon + 1))) {
      ++found.compared;
      found.differing += theirs[i] == ours[i] ? 0 : 1;
      found.one_machine = theirs[1] == ours[1];
    }
  }
  return found;
}

std::string unrepeatable(std::string_view what) {
  return text(
      "prepare: {} gave two different results under one key, so it uses randomness or state that "
      "samestep does not hold. Batches would differ on a rerun, after a resume or with other "
      "workers. Seed any generator from sample_seed(), copy stored data before you change it in "
      "place, and leave out times and ids; or accept this with {}.",
      what, kCheckOff);
}

std::optional<std::string> compare_samples(const std::string& saved, const std::string& own) {
  const auto [compared, differing, one_machine] = difference_of(saved, own);
  if (differing == 0) {
    return std::nullopt;
  }
  const std::string found =
      text("{} of {} samples that were compared are not as they were when the state was saved",
           differing, compared);
  require(!one_machine,
          "load_state_dict: this is other data: {}, so the run would repeat and skip data. Use the "
          "same data in the same sequence; sort any list of files. If you have changed the data or "
          "its transforms on purpose, prepare the loader with {}.",
          found, kCheckOff);
  return text(
      "samestep: {}. The machine or the build has changed too, and may only round them "
      "differently. But if this is other data, or in another sequence, the run repeats and skips "
      "samples.",
      found);
}

}  // namespace samestep
