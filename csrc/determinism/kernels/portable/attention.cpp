// The kernel that scaled_dot_product_attention() calls on the CPU, unless it has dropout. With
// dropout torch computes attention from other ops, all of which are portable.
#include <ATen/ops/empty_like.h>

#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

/// A tensor of [batch][head][token][feature] in float32, with adjacent features.
Tensor with_adjacent_features(const Tensor& x) {
  return x.stride(-1) == 1 ? widened(x) : dense_floats(x);
}

/// A new one of this shape, in which a token's heads are adjacent, as torch has them.
Tensor empty_heads(at::IntArrayRef sizes) {
  Integers swapped = sizes.vec();
  std::swap(swapped[1], swapped[2]);
  return empty_floats(swapped).transpose(1, 2);
}

/// The inputs in float32, which must live as long as their description is used.
struct AttentionInputs {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor mask;

  AttentionInputs(const Tensor& q, const Tensor& k, const Tensor& v, double dropout,
                  const MaybeTensor& given_mask) {
    expect(dropout == 0 && q.dim() == 4 && k.dim() == 4 && k.sizes() == v.sizes() &&
           k.numel() > 0 && q.size(0) == k.size(0) && q.size(1) % k.size(1) == 0 &&
           q.size(3) == k.size(3) && q.dtype() == k.dtype() && q.dtype() == v.dtype());
    query = widened(q);
    key = widened(k);
    value = widened(v);
    if (given_mask) {
      expect((given_mask->dim() == 2 || given_mask->dim() == 4) &&
             (given_mask->dtype() == q.dtype() || given_mask->scalar_type() == at::kFloat));
      Integers sizes = given_mask->sizes().vec();
      sizes.back() = k.size(2);
      mask = with_adjacent_features(given_mask->expand(sizes))
                 .expand({q.size(0), q.size(1), q.size(2), k.size(2)});
    }
  }

  arithmetic::Attention described(const Tensor& out, const Tensor& log_sums, bool causal,
                                  std::optional<double> scale) const {
    const double usual = 1 / std::sqrt(static_cast<double>(query.size(3)));
    return {.query = matrices_of(query, 2),
            .key = matrices_of(key, 2),
            .value = matrices_of(value, 2),
            .mask = mask.defined() ? matrices_of(mask, 2) : arithmetic::Matrices(),
            .out = matrices_of(out, 2),
            .log_sums = matrices_of(log_sums, 2),
            .scale = static_cast<float>(scale.value_or(usual)),
            .causal = causal};
  }
};

Pair attend(const Tensor& query, const Tensor& key, const Tensor& value, double dropout,
            bool causal, const MaybeTensor& mask, std::optional<double> scale) {
  const AttentionInputs inputs(query, key, value, dropout, mask);
  const Tensor out =
      query.stride(3) == 1 ? at::empty_like(inputs.query) : empty_heads(query.sizes());
  const Tensor log_sums = empty_heads(query.sizes().slice(0, 3));
  math().attend(inputs.described(out, log_sums, causal, scale));
  return {rounded_as(out, query), log_sums};
}

Triple attend_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                       const Tensor& value, const Tensor& out, const Tensor& log_sums,
                       double dropout, bool causal, const MaybeTensor& mask,
                       std::optional<double> scale) {
  const AttentionInputs inputs(query, key, value, dropout, mask);
  expect(grad.sizes() == query.sizes() && out.sizes() == query.sizes() &&
         log_sums.sizes() == query.sizes().slice(0, 3));
  const Tensor dq = empty_heads(query.sizes());
  const Tensor dk = empty_heads(key.sizes()).zero_();
  const Tensor dv = empty_heads(value.sizes()).zero_();
  math().attend_backward(inputs.described(with_adjacent_features(out), log_sums, causal, scale),
                         {.out = matrices_of(with_adjacent_features(grad), 2),
                          .query = matrices_of(dq, 2),
                          .key = matrices_of(dk, 2),
                          .value = matrices_of(dv, 2)});
  return {rounded_as(dq, query), rounded_as(dk, key), rounded_as(dv, value)};
}

}  // namespace

void add_attention(Table& table) {
  table["_scaled_dot_product_flash_attention_for_cpu"] = computed_by(attend);
  table["_scaled_dot_product_flash_attention_for_cpu_backward"] = computed_by(attend_backward);
}

}  // namespace samestep::portable
