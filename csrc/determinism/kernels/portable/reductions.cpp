// Sums, means, variances, norms and what else is made of sums. Also the softmax, and two scans.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/logaddexp.h>

#include <cfloat>
#include <numeric>
#include <span>

#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using MaybeIntegers = std::optional<Integers>;

double sum_of_doubles(std::span<const double> terms) {
  constexpr auto kBlock = static_cast<size_t>(arithmetic::kSumBlock);
  if (terms.size() > kBlock) {
    std::vector<double> blocks;
    for (size_t first = 0; first < terms.size(); first += kBlock) {
      blocks.push_back(
          sum_of_doubles(terms.subspan(first, std::min(kBlock, terms.size() - first))));
    }
    return sum_of_doubles(blocks);
  }
  std::array<double, 32> sums = {};
  for (size_t i = 0; i < terms.size(); ++i) {
    sums[i % sums.size()] += terms[i];
  }
  for (size_t half = sums.size() / 2; half > 0; half /= 2) {
    std::transform(sums.begin(), sums.begin() + half, sums.begin() + half, sums.begin(),
                   std::plus());
  }
  return sums[0];
}

/// The dimensions that an op reduces. No list, or an empty one, stands for all.
class Reduction {
 public:
  Reduction(const Tensor& x, const MaybeIntegers& dims, bool keeps)
      : reduced_(dims && !dims->empty() ? at::dim_list_to_bitset(*dims, x.dim())
                                        : Dimensions().set()) {
    for (int64_t d = 0; d < x.dim(); ++d) {
      count_ *= reduced_[d] ? x.size(d) : 1;
      if (keeps || !reduced_[d]) {
        shape_.push_back(reduced_[d] ? 1 : x.size(d));
      }
    }
  }

  /// The number of terms in each sum.
  double count() const { return static_cast<double>(count_); }

  Tensor sums(const Tensor& x, Term term = Term::Value) const { return sums_of(term, x, reduced_); }
  Tensor means(const Tensor& x) const {
    const Tensor totals = sums(x);
    return apply_formula("quotient", {totals, count()}, totals);
  }
  Moments moments(const Tensor& x) const { return {x, reduced_}; }

  /// The sums of a float64 tensor, which metrics often are, in the sequence of arithmetic/sums.h.
  Tensor wide_sums(const Tensor& x) const {
    Integers order(x.dim());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_partition(order, [&](int64_t d) { return !reduced_[d]; });
    const Tensor terms = x.permute(order).contiguous();
    Tensor sums = at::empty({x.numel() / count_}, at::kDouble);
    const auto work = [&, from = terms.const_data_ptr<double>(), to = sums.data_ptr<double>()](
                          int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        to[i] = sum_of_doubles({from + (i * count_), static_cast<size_t>(count_)});
      }
    };
    arithmetic::for_stretches(sums.numel(), arithmetic::threads_for(16 * x.numel()), work);
    return sums;
  }

  /// Gives a new tensor of sums the shape and the dtype of the op's result.
  Tensor result(const Tensor& sums, at::ScalarType dtype) const {
    return sums.resize_(shape_).to(dtype);
  }

 private:
  Dimensions reduced_;
  Integers shape_;
  int64_t count_ = 1;
};

/// The input of a reduction with this `dtype` argument. It is undefined if that is not ours.
Tensor converted(const Tensor& x, MaybeDtype dtype) {
  return is_ours(dtype.value_or(x.scalar_type())) ? x.to(dtype.value_or(x.scalar_type()))
                                                  : Tensor();
}

template <bool kMean>
Tensor sum(const Tensor& given, const MaybeIntegers& dims, bool keeps, MaybeDtype dtype) {
  if (dtype.value_or(given.scalar_type()) == at::kDouble) {
    const Reduction reduction(given, dims, keeps);
    const Tensor sums = reduction.wide_sums(given.to(at::kDouble));
    return reduction.result(kMean ? sums.div_(reduction.count()) : sums, at::kDouble);
  }
  const Tensor x = converted(given, dtype);
  if (!x.defined()) {
    return {};
  }
  const Reduction reduction(x, dims, keeps);
  return reduction.result(kMean ? reduction.means(x) : reduction.sums(x), x.scalar_type());
}

Tensor nansum(const Tensor& x, const MaybeIntegers& dims, bool keeps, MaybeDtype dtype) {
  return sum<false>(x.masked_fill(x.isnan(), 0), dims, keeps, dtype);
}

template <bool kRoot>
Pair variance_and_mean(const Tensor& given, const MaybeIntegers& dims,
                       const std::optional<at::Scalar>& correction, bool keeps) {
  const Tensor x = widened(given);
  const Reduction reduction(x, dims, keeps);
  const double freedom = reduction.count() - correction.value_or(1).toDouble();
  if (freedom <= 0) {
    TORCH_WARN(kRoot ? "std" : "var",
               "(): degrees of freedom is <= 0. Correction should be strictly less than the "
               "reduction factor (input numel divided by output numel).");
  }
  const Moments moments = reduction.moments(x);
  const Tensor spread = moments.squares / std::max(freedom, 0.0);
  return {reduction.result(kRoot ? wide_roots(spread) : spread, given.scalar_type()),
          reduction.result(moments.mean, given.scalar_type())};
}

template <bool kRoot>
Tensor variance(const Tensor& x, const MaybeIntegers& dims,
                const std::optional<at::Scalar>& correction, bool keeps) {
  return std::get<0>(variance_and_mean<kRoot>(x, dims, correction, keeps));
}

/// The p-norm or, without kRoot, its p-th power.
template <bool kRoot>
Tensor norm(const Tensor& given, const std::optional<at::Scalar>& order, const MaybeIntegers& dims,
            bool keeps, MaybeDtype dtype) {
  const at::ScalarType type = dtype.value_or(given.scalar_type());
  if (!is_ours(type)) {
    return {};
  }
  expect(c10::promoteTypes(type, given.scalar_type()) == type);
  const Tensor x = widened(given);
  const double p = order.value_or(2).toDouble();
  const Reduction reduction(x, dims, keeps);
  const Integers all = dims.value_or(Integers());
  if (std::isinf(p) && kRoot) {
    return (p > 0 ? x.abs().amax(all, keeps) : x.abs().amin(all, keeps)).to(type).contiguous();
  }
  if (p == 2) {
    const Tensor sums = reduction.sums(x, Term::Square);
    return reduction.result(kRoot ? sums.sqrt_() : sums, type);
  }
  if (p == 1 || (p == 0 && kRoot)) {
    return reduction.result(reduction.sums(p == 1 ? x.abs() : x.ne(0)), type);
  }
  if (!kRoot) {
    return reduction.result(reduction.sums(x.abs().pow_(p)), type);
  }
  // Measured by the element that counts most, no power overflows.
  const Tensor sizes = x.abs();
  const Tensor unit =
      (p > 0 ? sizes.amax(all, true) : sizes.amin(all, true)).clamp_(0x1p-149, FLT_MAX);
  const Tensor sums = reduction.sums(sizes.div_(unit).pow_(p));
  return reduction.result(apply_formula("root", {sums, p}, sums).mul_(unit), type);
}

/// torch's running product is a plain loop in float64, and a product is its last element.
Tensor product(const Tensor& given, const IValue& second, std::optional<bool> keeps,
               MaybeDtype third) {
  // One overload takes a dimension, `keeps` and a dtype, and the other only a dtype.
  const Tensor x = converted(given, keeps ? third : second.toOptional<at::ScalarType>());
  if (!x.defined()) {
    return {};
  }
  const bool along = keeps && x.dim() > 0;
  const int64_t dim = keeps ? second.toInt() : 0;
  const Tensor running = widened(along ? x : x.flatten()).cumprod(dim);
  const Tensor last = running.narrow(dim, -1, 1);
  return rounded_as(along && *keeps ? last : last.squeeze(dim), x)
      .clone(at::MemoryFormat::Contiguous);
}

/// After the round with the distance d, each element has taken in the 2d - 1 before it.
Tensor log_cumulative_sum_exp(const Tensor& x, int64_t dim) {
  const Tensor sums = dense_floats(x).clone();
  const int64_t length = x.dim() == 0 ? 1 : x.size(dim);
  for (int64_t distance = 1; distance < length; distance *= 2) {
    const Tensor later = sums.slice(dim, distance);
    later.copy_(at::logaddexp(sums.slice(dim, 0, length - distance), later));
  }
  return rounded_as(sums, x);
}

Tensor renorm(const Tensor& x, const at::Scalar& p, int64_t dim, const at::Scalar& most) {
  expect(x.dim() > 1 && p.toDouble() > 0 && most.toDouble() >= 0);
  Integers others(x.dim());
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, at::maybe_wrap_dim(dim, x.dim()));
  const Tensor norms = norm<true>(x, p, others, /*keeps=*/true, at::kFloat);
  const Tensor factors = apply_formula("quotient", {most.toDouble(), norms + 1e-7});
  return rounded_as(x * factors.masked_fill_(norms.gt(most).logical_not_(), 1), x).contiguous();
}

/// A contiguous tensor as rows along `dim`, or nothing if a row's elements are not adjacent. The
/// arithmetic has the softmax of such rows. Any other is made of formulas and sums, to the same
/// bits.
std::optional<arithmetic::Rows> rows_along(const Tensor& x, int64_t dim) {
  const int64_t length = x.dim() == 0 ? 1 : x.size(dim);
  if (x.dim() > 0 && c10::multiply_integers(x.sizes().slice(dim + 1)) > 1) {
    return std::nullopt;
  }
  return arithmetic::Rows{.count = x.numel() / length, .length = length};
}

template <bool kLogarithm>
Tensor softmax(const Tensor& given, int64_t given_dim, bool half_to_float) {
  expect(!half_to_float);
  const int64_t dim = at::maybe_wrap_dim(given_dim, given.dim());
  const Tensor x = dense_floats(given);
  const Tensor out = empty_floats(x.sizes());
  if (const auto rows = rows_along(x, dim)) {
    math().softmax(*rows, kLogarithm, floats_of(x), floats_of(out));
    return rounded_as(out, given);
  }
  const Tensor shift = x.amax(dim, /*keepdim=*/true);
  const Tensor sums =
      sums_of(Term::Value, apply_formula("shifted_exp", {x, shift}, out), Dimensions().set(dim));
  return rounded_as(kLogarithm ? apply_formula("normalize", {x, shift, 1, sums.log_().neg_()}, out)
                               : out.mul_(sums.reciprocal_()),
                    given);
}

template <bool kLogarithm>
Tensor softmax_backward(const Tensor& grad, const Tensor& result, int64_t given_dim) {
  expect(grad.sizes() == result.sizes() && grad.dtype() == result.dtype());
  const int64_t dim = at::maybe_wrap_dim(given_dim, grad.dim());
  const Tensor dy = dense_floats(grad);
  const Tensor y = dense_floats(result);
  const Tensor out = empty_floats(y.sizes());
  if (const auto rows = rows_along(y, dim)) {
    math().softmax_backward(*rows, kLogarithm, floats_of(dy), floats_of(y), floats_of(out));
  } else if (kLogarithm) {
    const Tensor sums = sums_of(Term::Value, dy, Dimensions().set(dim));
    apply_formula("log_softmax_backward", {dy, y, sums}, out);
  } else {
    const Tensor sums = sums_of(Term::Product, y, Dimensions().set(dim), {}, dy);
    apply_formula("softmax_backward", {dy, y, sums}, out);
  }
  return rounded_as(out, grad);
}

}  // namespace

void add_reductions(Table& table) {
  table["sum"] = computed_by(sum<false>, /*checks_dtypes=*/true);
  table["mean"] = computed_by(sum<true>, /*checks_dtypes=*/true);
  table["nansum"] = computed_by(nansum, /*checks_dtypes=*/true);
  table["prod"] = computed_by(product, /*checks_dtypes=*/true);
  table["var"] = computed_by(variance<false>);
  table["std"] = computed_by(variance<true>);
  table["var_mean"] = computed_by(variance_and_mean<false>);
  table["std_mean"] = computed_by(variance_and_mean<true>);
  table["norm"] = table["linalg_vector_norm"] = computed_by(norm<true>);
  table["linalg__powsum"] = computed_by(norm<false>);
  table["renorm"] = computed_by(renorm);
  table["_logcumsumexp"] = computed_by(log_cumulative_sum_exp);
  table["_softmax"] = computed_by(softmax<false>);
  table["_log_softmax"] = computed_by(softmax<true>);
  table["_softmax_backward_data"] = computed_by(softmax_backward<false>);
  table["_log_softmax_backward_data"] = computed_by(softmax_backward<true>);
}

}  // namespace samestep::portable
