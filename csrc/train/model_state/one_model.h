// Checks that the ranks hold one model. There is no end to the ways in which they can drift apart,
// from a rate that follows one rank's metric to a draw between steps, but all show in the weights.
#pragma once

#include <ATen/ops/cat.h>

#include "base/hash.h"
#include "base/tensor_digest.h"
#include "base/unobserved.h"
#include "distributed/agreement.h"
#include "train/model_state/model_state.h"

namespace samestep {

inline constexpr std::string_view kSameUpdate =
    "Make every update the same on all ranks: use one learning rate, follow only metrics that all "
    "ranks share, and draw from generators that were seeded alike";

/// A few elements of each parameter, as a step begins. They are always the same ones.
class WeightSample {
 public:
  WeightSample() = default;
  explicit WeightSample(const ModelTensors& model) {
    constexpr int64_t kElements = 16;
    std::map<std::pair<c10::DeviceIndex, at::ScalarType>, size_t> kinds;
    std::vector<std::vector<at::Tensor>> views;
    for (size_t i = 0; i < model.parameters.size(); ++i) {
      const at::Tensor& own = model.parameters[i];
      if (!is_dense(own) || !own.is_floating_point() || !own.is_non_overlapping_and_dense() ||
          own.key_set().has(c10::DispatchKey::Python) || own.numel() == 0) {
        continue;
      }
      const size_t kind =
          kinds.try_emplace({own.device().index(), own.scalar_type()}, kinds.size()).first->second;
      views.resize(kinds.size());
      parts_.resize(kinds.size());
      const int64_t count = std::min(kElements, own.numel());
      const int64_t stride =
          std::max<int64_t>(own.numel() - 1, 1) / std::max<int64_t>(count - 1, 1);
      views[kind].push_back(own.as_strided({count}, {stride}));
      parts_[kind].emplace_back(model.names.at(i), count);
    }
    values_ =
        transformed(views, [](const auto& of_one) { return at::cat(of_one).to(at::kDouble); });
  }

  /// The elements, as a float64 vector for each device and dtype.
  const std::vector<at::Tensor>& values() const { return values_; }
  /// A digest for each parameter. `on_host` begins with copies of values() on the CPU, which the
  /// caller makes together with whatever else it must wait for.
  std::vector<uint32_t> digests(const std::vector<at::Tensor>& on_host) const {
    std::vector<uint32_t> all;
    for (size_t kind = 0; kind < parts_.size(); ++kind) {
      const auto* next = on_host[kind].const_data_ptr<double>();
      for (const auto& [name, count] : parts_[kind]) {
        all.push_back(static_cast<uint32_t>(hash_bytes(next, static_cast<size_t>(count) * 8)));
        next += count;
      }
    }
    return all;
  }

  /// Takes all ranks' digests, and returns a refusal that names a parameter if they differ.
  std::optional<std::string> compare(const std::vector<std::vector<uint32_t>>& ranks) const {
    for (size_t rank = 1; rank < ranks.size(); ++rank) {
      // A rank whose reducer checks nothing has sent none.
      if (ranks[rank] == ranks[0] || ranks[rank].size() != ranks[0].size()) {
        continue;
      }
      for (size_t number = 0; const auto& [name, count] : parts_ | std::views::join) {
        if (ranks[rank].at(number) != ranks[0].at(number)) {
          return text(
              "backward: ranks 0 and {} have different values in {}, so they no longer train one "
              "model. {}. Or accept this with the reducer's {}.",
              rank, printable(name), kSameUpdate, kCheckOff);
        }
        ++number;
      }
    }
    return std::nullopt;
  }

 private:
  std::vector<at::Tensor> values_;
  /// For each of those, the name of each parameter in it and the number of its elements.
  std::vector<std::vector<std::pair<std::string, int64_t>>> parts_;
};

/// Collective. Compares whole tensors by their names, for a save. Returns a warning on all ranks if
/// one differs. A tensor that some rank has not passed is left out.
inline std::optional<std::string> compare_models(const Group& group,
                                                 const std::map<std::string, at::Tensor>& tensors) {
  if (group.size() == 1) {
    return std::nullopt;
  }
  const Unobserved unobserved;
  const auto digests =
      digest_each(transformed(tensors, [](const auto& one) { return one.second; }));
  // Names travel as hashes, since a model may have thousands.
  std::map<uint64_t, uint64_t> own;
  for (size_t i = 0; const auto& [name, tensor] : tensors) {
    own[hash_text(name)] = digests[i++];
  }
  const auto all = gather_values(group, "save_checkpoint", own);
  for (const auto& [name, tensor] : tensors) {
    std::set<uint64_t> seen;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      const auto found = all[rank].find(hash_text(name));
      if (found != all[rank].end() && seen.insert(found->second).second && seen.size() > 1) {
        return text(
            "samestep: ranks 0 and {} have different values in {}, so they do not hold one model, "
            "and the checkpoint has rank 0's. {}.",
            rank, printable(name), kSameUpdate);
      }
    }
  }
  return std::nullopt;
}

}  // namespace samestep
