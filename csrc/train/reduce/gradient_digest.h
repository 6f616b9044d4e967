// The digest of a step's gradients that a journal holds. It is a sum with a term for each element,
// in which the element's place plays no part. So ranks can add up the digests of their shards, and
// the result does not depend on their number, on the sharding or on the parameters' sequence.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_real.h>

#include <map>
#include <vector>

#include "base/hash.h"
#include "base/lists.h"

namespace samestep {

/// Adds up gradients of one device and dtype. They are joined into chunks, so that the number of
/// kernels follows their size and not their number, and the temporary tensors stay small.
class TermSum {
 public:
  void add(const at::Tensor& flat) {
    const int64_t chunk = flat.is_cpu() ? int64_t{1} << 16 : int64_t{1} << 23;
    for (int64_t start = 0; start < flat.numel();) {
      pieces_.push_back(flat.slice(0, start, start + chunk - held_));
      start += pieces_.back().numel();
      held_ += pieces_.back().numel();
      if (held_ == chunk) {
        end_chunk();
      }
    }
  }

  at::Tensor total() {
    end_chunk();
    return total_;
  }

 private:
  void end_chunk() {
    if (std::exchange(held_, 0) == 0) {
      return;
    }
    at::Tensor values = at::cat(std::exchange(pieces_, {}));
    values = values.scalar_type() == at::kDouble ? values : values.to(at::kFloat);
    // Adding 0 turns -0 into 0. The term of 32 bits w is then w * (w + gamma), modulo 2^64.
    const at::Tensor words = values.add_(0).view(at::kInt).to(at::kLong);
    const at::Tensor sum = words.add(static_cast<int64_t>(kGolden)).mul_(words).sum();
    total_ = total_.defined() ? total_.add_(sum) : sum;
  }

  std::vector<at::Tensor> pieces_;
  int64_t held_ = 0;
  at::Tensor total_;
};

/// A digest has this many bits, so that a float64 holds it exactly and it can travel to the host
/// with the step's losses.
inline constexpr int kGradientDigestBits = 52;

/// The digest of these dense gradients, as a float64 scalar for each device and dtype. It is
/// computed there, without waiting for the device. Zeros and undefined tensors add nothing.
inline std::vector<at::Tensor> digest_gradients(const std::vector<at::Tensor>& gradients) {
  std::map<std::string, TermSum> sums;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined() && gradient.numel() > 0) {
      const at::Tensor real = gradient.is_complex() ? at::view_as_real(gradient) : gradient;
      sums[c10::str(real.device(), real.scalar_type())].add(real.reshape(-1));
    }
  }
  return transformed(sums, [](auto entry) {
    return entry.second.total()
        .bitwise_and_((int64_t{1} << kGradientDigestBits) - 1)
        .to(at::kDouble);
  });
}

}  // namespace samestep
