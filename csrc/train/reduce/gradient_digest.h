// The digest of a step's gradients that a journal holds. It is a sum with a term for each element,
// in which the element's place plays no part. So ranks can add up the digests of their shards, and
// the result does not depend on their number, on the sharding or on the parameters' sequence.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace samestep {

/// A digest has this many bits, so that a float64 holds it exactly and it can travel to the host
/// with the step's losses.
inline constexpr int kGradientDigestBits = 52;

/// The digest of these dense gradients, as a float64 scalar for each device and dtype. It is
/// computed there, without waiting for the device. Zeros and undefined tensors add nothing.
std::vector<at::Tensor> digest_gradients(const std::vector<at::Tensor>& gradients);

}  // namespace samestep
