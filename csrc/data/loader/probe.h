// Finds out, at the cost of a few samples, whether a dataset is a function of index and key.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "base/error.h"
#include "base/generators.h"
#include "base/hash.h"
#include "base/op_watch.h"
#include "base/tensor_digest.h"
#include "data/loader/fetch.h"
#include "order/samples.h"

namespace samestep {

/// Notes whether this thread calls a random op without giving it a generator.
struct DrawWatch {
  void before_op(const at::RecordFunction& call) {
    const auto name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    seen = seen || (op && op->hasTag(at::Tag::nondeterministic_seeded) &&
                    std::ranges::none_of(call.inputs(), &c10::IValue::isGenerator));
  }

  bool seen = false;
  OpWatch<DrawWatch> watch{*this};
};

/// A digest of the batch's tensors. Whatever else it holds is left out.
inline uint64_t digest_batch(const detail::Source& source, const detail::AnyBatch& batch) {
  uint64_t hash = 0;
  source.visit(batch, [&](const at::Tensor& tensor) { hash = absorb(hash, digest_any(tensor)); });
  return hash;
}

/// Fetches the job's first few samples twice, and returns a refusal if they differ, or if the
/// dataset draws from torch's default generator. A fetch that throws gives none: a collation may
/// insist on whole batches.
inline std::optional<std::string> probe(detail::Source& source, Job job) try {
  constexpr size_t kProbed = 4;
  job.indices.resize(std::min(job.indices.size(), kProbed));
  const at::Generator shared = default_generator(at::kCPU);
  const uint64_t before = generator_digest(shared);
  DrawWatch draws;
  const uint64_t first = digest_batch(source, fetch_keyed(source, job));
  // Neither sign is enough alone: another thread may move the generator, and an op such as dropout
  // counts as random even when it is off. Equal results would prove nothing, since a draw may only
  // decide on a rare augmentation.
  if (draws.seen && generator_digest(shared) != before) {
    return "prepare: the dataset draws from torch's default generator, which the workers and the "
           "model share. Batches would differ after a resume, or with other workers or ranks. Pass "
           "samestep::sample_generator() to each random op, or accept this with .check = false.";
  }
  if (digest_batch(source, fetch_keyed(source, job)) != first) {
    return unrepeatable(text("the dataset, at position {},", job.keys.position));
  }
  return std::nullopt;
} catch (const DatasetError&) {
  return std::nullopt;
}

}  // namespace samestep
