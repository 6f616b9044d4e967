// Finds out, at the cost of a few samples, whether a dataset is a function of index and key.
#pragma once

#include <optional>

#include "data/loader/fetch.h"

namespace samestep {

/// A digest of the batch's tensors. Whatever else it holds is left out.
uint64_t digest_batch(const detail::Source& source, const detail::AnyBatch& batch);

/// Fetches the job's first few samples twice, and returns a refusal if they differ, or if the
/// dataset draws from torch's default generator. A fetch that throws gives none: a collation may
/// insist on whole batches.
std::optional<std::string> probe(detail::Source& source, Job job);

}  // namespace samestep
