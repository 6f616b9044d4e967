// How a state knows its data: by the digests of a few samples, which prepare() takes under a fixed
// key. A state holds them as one text, whose form docs/formats.md gives.
#pragma once

#include <samestep/order/order.h>

#include <optional>
#include <string>
#include <vector>

namespace samestep {

/// The seed under which those samples are fetched, whatever the loader's own is.
inline constexpr uint64_t kSampleSeed = 0;

/// The dataset indices of the samples, for a loader with this order. Each source of a mixture gets
/// its own, which stay among the samples that the source had when the run began.
std::vector<int64_t> sampled_indices(const Order& order);

/// One sample, which has been fetched twice.
struct SampleDigests {
  /// Says which sample this is: its index, and the epoch of a dataset that has one. Two states'
  /// samples are compared only where their labels are equal.
  std::string label;
  /// Nothing stands for a fetch that has failed.
  std::optional<uint64_t> first;
  std::optional<uint64_t> second;
};

/// The text for a state. `machine` describes what else than the data decides a sample's bits. A
/// sample that came out in two ways is left out.
std::string samples_text(std::string_view language, std::string_view machine,
                         const std::vector<SampleDigests>& samples);

/// How two such texts differ.
struct SampleDifference {
  int64_t compared = 0;
  int64_t differing = 0;
  /// Whether only the data can be the cause.
  bool one_machine = false;
};
SampleDifference difference_of(const std::string& first, const std::string& second);

/// The refusal for `what`, such as "dataset index 5", which has given two results under one key.
std::string unrepeatable(std::string_view what);

/// Compares the text of a state with that of a loader. Throws std::invalid_argument if a sample
/// differs, unless the machine does too, and then it returns a warning.
std::optional<std::string> compare_samples(const std::string& saved, const std::string& own);

}  // namespace samestep
