// A norm that no sequence of additions can change. Each element is divided by the largest magnitude
// and raised to the norm's power in float64, which gives a number from 0 to 1. That is cut to 60
// binary places, and integers add exactly. docs/formats.md pins the steps.
#include "train/reduce/clip.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/full.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <atomic>
#include <cmath>

#include "base/error.h"
#include "base/simd.h"
#include "base/tensor_digest.h"
#include "base/threads.h"
#include "base/unobserved.h"
#include "train/model_state/model_state.h"

namespace samestep {
namespace {

/// The sum is held in digits of 30 bits, so that each fits an int32, which SIMD can convert to.
constexpr int64_t kDigit = int64_t{1} << 30;
/// The most elements that are worked on at a time, which bounds the memory for temporaries.
constexpr int64_t kPiece = int64_t{1} << 22;

/// The real numbers that make up a gradient's norm, as a flat tensor, in any sequence.
at::Tensor elements_of(const at::Tensor& gradient, double norm_type) {
  at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient.to_dense();
  require(
      is_dense(values),
      "clip_grad_norm_: a gradient must be a plain tensor that holds its data; got a sharded or "
      "other special {}. Use torch's clip_grad_norm_.",
      describe(gradient));
  values = values.resolve_conj().resolve_neg();
  if (values.is_complex()) {
    values = norm_type == 2 ? at::view_as_real(values) : values.abs();
  }
  values = values.is_non_overlapping_and_dense() ? values : values.contiguous();
  return values.as_strided({values.numel()}, {1});
}

/// The sums of the high and of the low digits of a float32 piece on the CPU.
at::Tensor digit_sums_on_cpu(const at::Tensor& piece, double scale, bool squares) {
  const auto* const values = piece.const_data_ptr<float>();
  std::atomic<int64_t> all_high = 0;
  std::atomic<int64_t> all_low = 0;
  for_stretches(piece, 1 << 17, [&](int64_t begin, int64_t end) {
    with_simd(best_simd(), [&] {
      int64_t high = 0;
      int64_t low = 0;
      for (int64_t i = begin; i < end; ++i) {
        const double share = std::abs(values[i] * scale);
        const double shifted = share * (squares ? share : 1.0) * kDigit;
        const auto digit = static_cast<int32_t>(shifted);
        high += digit;
        low += static_cast<int32_t>((shifted - digit) * kDigit);
      }
      all_high += high;
      all_low += low;
    });
  });
  return at::tensor({all_high.load(), all_low.load()}, piece.options().dtype(at::kLong));
}

/// digit_sums_on_cpu() for any piece. `scale` is a float64 scalar.
at::Tensor digit_sums(const at::Tensor& piece, const at::Tensor& scale, bool squares) {
  if (piece.is_cpu() && piece.scalar_type() != at::kDouble) {
    // A scale of 0 stands for a norm that is not finite, whose elements cannot become integers.
    const auto factor = scale.item<double>();
    return digit_sums_on_cpu(piece.narrow(0, 0, factor == 0 ? 0 : piece.numel()).to(at::kFloat),
                             factor, squares);
  }
  const at::Tensor share =
      piece.to(at::kDouble).mul(scale.to(piece.device())).abs_().nan_to_num_(0);
  const at::Tensor shifted = (squares ? share.mul_(share) : share).mul_(kDigit);
  const at::Tensor high = shifted.to(at::kLong);
  return at::stack({high.sum(), shifted.sub_(high).mul_(kDigit).to(at::kLong).sum()});
}

/// Collective. Combines the `own` values of all ranks of the groups. `combine` takes them as rows.
template <typename Combine>
at::Tensor over_groups(const std::vector<Group>& groups, at::Tensor own, const Combine& combine) {
  for (const Group& group : groups) {
    if (group.size() > 1) {
      own = combine(gather_bytes(group, own.view(at::kByte)).view(own.scalar_type()));
    }
  }
  return own;
}

/// The joint norm of flat tensors, none of which is empty, as a float64 scalar on `device`.
at::Tensor exact_norm(const std::vector<GradientShards>& all, double norm_type, at::Device device) {
  at::Tensor largest = at::zeros({}, at::dtype(at::kDouble).device(device));
  for (const auto& [flat, groups] : all) {
    for (const at::Tensor& values : flat) {
      const auto [low, high] = at::aminmax(values);
      largest = at::maximum(largest, at::maximum(low.abs(), high.abs()).to(largest.options()));
    }
    largest = over_groups(groups, largest.view({1}),
                          [](const at::Tensor& rows) { return rows.amax(0); })[0];
  }
  if (std::isinf(norm_type)) {
    return largest;
  }
  const at::Tensor unit = largest.clamp_min(0x1p-1000);
  const at::Tensor scale = at::where(largest.isfinite(), unit.reciprocal(), 0.0);
  const at::Tensor digits = at::zeros({3}, largest.options().dtype(at::kLong));
  for (const auto& [flat, groups] : all) {
    std::vector<at::Tensor> sums{digits.new_zeros({2})};
    for (const at::Tensor& values : flat) {
      for (const at::Tensor& piece : values.split(kPiece)) {
        sums.push_back(digit_sums(piece, scale, norm_type == 2).to(device));
      }
    }
    const at::Tensor table = at::stack(sums);
    const at::Tensor carries = table.floor_divide(kDigit).sum(0);
    const at::Tensor rests = table.remainder(kDigit).sum(0);
    const at::Tensor own = at::stack({carries[0], rests[0] + carries[1], rests[1]});
    digits.add_(over_groups(groups, own, [](const at::Tensor& rows) { return rows.sum(0); }));
  }
  // Carry, so that the three digits are the same however the elements were cut into pieces.
  const at::Tensor middle = digits[1] + digits[2].floor_divide(kDigit);
  const auto real = [](const at::Tensor& digit) { return digit.to(at::kDouble); };
  const at::Tensor total = real(digits[0] + middle.floor_divide(kDigit)) +
                           (real(middle.remainder(kDigit)) * 0x1p-30) +
                           (real(digits[2].remainder(kDigit)) * 0x1p-60);
  return at::where(largest.isfinite(), (norm_type == 2 ? total.sqrt() : total) * unit, largest);
}

}  // namespace

at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                           double norm_type, bool error_if_nonfinite) {
  GradientShards whole;
  for (const at::Tensor& parameter : distinct(parameters)) {
    if (parameter.grad().defined()) {
      whole.gradients.push_back(parameter.grad());
    }
  }
  return clip_shards({whole}, max_norm, norm_type, error_if_nonfinite);
}

at::Tensor clip_shards(const std::vector<GradientShards>& all, double max_norm, double norm_type,
                       bool error_if_nonfinite) {
  require(norm_type == 1 || norm_type == 2 || norm_type == HUGE_VAL,
          "clip_grad_norm_: norm_type must be 1, 2 or infinity; got {}. Use one of those.",
          norm_type);
  require(max_norm >= 0, "clip_grad_norm_: max_norm must be 0 or more; got {}. Pass such a number.",
          max_norm);
  const Unobserved unobserved;
  std::vector<at::Tensor> gradients;
  std::vector<GradientShards> flat;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  for (const GradientShards& shards : all) {
    flat.push_back({.gradients = {}, .groups = shards.groups});
    for (const at::Tensor& gradient : shards.gradients) {
      at::Tensor values = elements_of(gradient, norm_type);
      // An empty shard counts here, so that all ranks choose the same device and dtype.
      if (values.numel() > 0 || !shards.groups.empty()) {
        device = device.is_cpu() ? values.device() : device;
        dtype = values.scalar_type() == at::kDouble ? at::kDouble : dtype;
      }
      if (values.numel() > 0) {
        gradients.push_back(gradient);
        flat.back().gradients.push_back(std::move(values));
      }
    }
  }
  const at::Tensor norm = exact_norm(flat, norm_type, device);
  if (error_if_nonfinite && !std::isfinite(norm.item<double>())) {
    fail<std::runtime_error>(
        "clip_grad_norm_: the gradients' norm is {}, so they cannot be clipped. Skip this step, or "
        "turn error_if_nonfinite off.",
        norm.item<double>());
  }
  const at::Tensor factor = (at::full({}, max_norm, norm.options()) / (norm + 1e-6)).clamp_max(1.0);
  // On a GPU, asking whether there is anything to do would make the host wait.
  if (!factor.is_cpu() || factor.item<double>() != 1) {
    for (const at::Tensor& gradient : gradients) {
      const bool wide = c10::toRealValueType(gradient.scalar_type()) == at::kDouble;
      gradient.mul_(factor.to(gradient.device(), wide ? at::kDouble : at::kFloat));
    }
  }
  return norm.to(dtype);
}

}  // namespace samestep
