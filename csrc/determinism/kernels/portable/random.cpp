// Ops that fill a tensor: with random numbers, or with a range.
//
// uniform_() and normal_() take the same numbers from the generator as torch's kernels, and agree
// with them to rounding. torch's bernoulli_() and exponential_() use MKL's generator where they
// have it. Ours take a key from the generator, and the key's sequence in arithmetic/draws.h.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cfloat>

#include "determinism/kernels/arithmetic/host.h"
#include "determinism/kernels/portable/choice.h"
#include "determinism/kernels/portable/tensors.h"

namespace samestep::portable {
namespace {

using arithmetic::Operand;
using MaybeGenerator = std::optional<at::Generator>;

/// Numbers are made in batches of this many, which stay in the cache.
constexpr int64_t kBatch = 1024;
using Batch = std::array<float, kBatch>;

Operand each_of(const float* floats) {
  return {.data = floats, .step = sizeof(float)};
}
Operand always(const float& value) {
  return {.data = &value};
}

/// The elements of a contiguous tensor from `first` on.
Operand elements_of(const Tensor& tensor, int64_t first) {
  return {.data = static_cast<char*>(tensor.data_ptr()) + (first * tensor.element_size()),
          .element = element_of(tensor.scalar_type()),
          .step = tensor.element_size()};
}

void run_batch(const arithmetic::Formula& formula, int64_t count,
               std::initializer_list<Operand> operands) {
  math().apply(formula, operands.begin(), count, 1);
}

/// The generator of a call, which is locked for as long as this lives.
class Source {
 public:
  Source(const Tensor& filled, const MaybeGenerator& given)
      : generator_(at::get_generator_or_default<at::CPUGeneratorImpl>(
            given, at::detail::getDefaultCPUGenerator())),
        lock_(generator_->mutex_) {
    at::assert_no_internal_overlap(filled);
  }

  at::CPUGeneratorImpl* operator->() const { return generator_; }

  /// A number in [0, 1), from 24 or from 53 bits.
  float next() const { return static_cast<float>(generator_->random() & 0xFF'FFFFU) * 0x1p-24F; }
  double next_double() const {
    return static_cast<double>(generator_->random64() & ((uint64_t{1} << 53) - 1)) * 0x1p-53;
  }

 private:
  at::CPUGeneratorImpl* generator_;
  std::scoped_lock<std::mutex> lock_;
};

/// Calls `fill(operand, count)` for stretches of the tensor, in the sequence of its memory.
template <typename Fill>
void fill_in_memory_order(const Tensor& tensor, const Fill& fill) {
  at::TensorIterator iterator = at::TensorIterator::borrowing_nullary_op(tensor);
  const arithmetic::Element element = element_of(tensor.scalar_type());
  const auto loop = [&](char** data, const int64_t* strides, int64_t count) {
    for (int64_t first = 0; first < count; first += kBatch) {
      fill(Operand{.data = data[0] + (first * strides[0]), .element = element, .step = strides[0]},
           std::min(kBatch, count - first));
    }
  };
  iterator.serial_for_each(loop, {0, tensor.numel()});
}

Tensor uniform(const Tensor& tensor, double from, double to, const MaybeGenerator& generator) {
  const double limit = tensor.scalar_type() == at::kHalf ? 65504 : FLT_MAX;
  expect(from <= to && -limit <= from && to <= limit && to - from <= limit);
  const Source source(tensor, generator);
  const auto low = static_cast<float>(from);
  const auto high = static_cast<float>(to);
  const float width = high - low;
  Batch draws;
  fill_in_memory_order(tensor, [&](const Operand& out, int64_t count) {
    std::generate_n(draws.begin(), count, [&] { return source.next(); });
    run_batch(formula_named("add"), count,
              {out, always(low), each_of(draws.data()), always(width)});
  });
  // Rounding may have reached the upper end, which the range does not include.
  return tensor.masked_fill_(tensor.eq(to), from);
}

/// torch draws 16 numbers for 16 elements: 8 for the lengths of vectors and 8 for their angles. The
/// elements are the vectors' first coordinates, and then their second.
void fill_normal_in_sixteens(const Source& source, const Tensor& tensor, int64_t first,
                             int64_t count, float mean, float deviation) {
  Batch lengths;
  Batch angles;
  Batch phases;
  for (int64_t i = 0; i < count; i += 16) {
    for (int64_t j = i; j < i + 8; ++j) {
      lengths[j] = lengths[j + 8] = 1 - source.next();
      phases[j] = 0;
      phases[j + 8] = 0.25F;
    }
    for (int64_t j = i; j < i + 8; ++j) {
      angles[j] = angles[j + 8] = source.next();
    }
  }
  run_batch(formula_named("normal"), count,
            {elements_of(tensor, first), each_of(lengths.data()), each_of(angles.data()),
             each_of(phases.data()), always(deviation), always(mean)});
}

/// For other tensors, torch draws two doubles for two elements. The generator keeps the second.
float next_normal(const Source& source) {
  if (const std::optional<double> kept = source->next_double_normal_sample()) {
    source->set_next_double_normal_sample(std::nullopt);
    return static_cast<float>(*kept);
  }
  static const arithmetic::Formula& formula = formula_named("normal");
  const auto angle = static_cast<float>(source.next_double());
  const auto length = static_cast<float>(1 - source.next_double());
  const std::array phases = {0.0F, 0.25F};
  std::array<float, 2> pair = {};
  run_batch(formula, 2,
            {each_of(pair.data()), always(length), always(angle), each_of(phases.data()), always(1),
             always(0)});
  source->set_next_double_normal_sample(pair[1]);
  return pair[0];
}

Tensor fill_normal(const Tensor& tensor, float mean, float deviation,
                   const MaybeGenerator& generator) {
  expect(deviation >= 0 && is_ours(tensor.scalar_type()));
  const Source source(tensor, generator);
  const int64_t size = tensor.numel();
  if (size < 16 || !tensor.is_contiguous()) {
    Batch draws;
    fill_in_memory_order(tensor, [&](const Operand& out, int64_t count) {
      std::generate_n(draws.begin(), count, [&] { return next_normal(source); });
      run_batch(formula_named("add"), count,
                {out, always(mean), each_of(draws.data()), always(deviation)});
    });
    return tensor;
  }
  // torch draws for the elements beyond the last sixteen, but then makes the last sixteen anew.
  const int64_t whole = size / 16 * 16;
  for (int64_t first = 0; first < whole; first += kBatch) {
    fill_normal_in_sixteens(source, tensor, first, std::min(kBatch, whole - first), mean,
                            deviation);
  }
  if (whole < size) {
    for (int64_t i = whole; i < size && tensor.scalar_type() == at::kFloat; ++i) {
      source.next();
    }
    fill_normal_in_sixteens(source, tensor, size - 16, 16, mean, deviation);
  }
  return tensor;
}

/// normal_(tensor, mean, deviation, generator), or normal(mean, deviation, generator) in which one
/// or both are tensors.
std::optional<Results> normal(const Call& call) {
  const Arguments a = call.arguments;
  if (a.size() == 4) {
    return Results{fill_normal(call.target, a[1].toScalar().toFloat(), a[2].toScalar().toFloat(),
                               argument<MaybeGenerator>(a, 3))};
  }
  const auto input = [](const IValue& v) {
    return v.isTensor() ? Input(v.toTensor()) : v.toDouble();
  };
  const Tensor& first = a[a[0].isTensor() ? 0 : 1].toTensor();
  const Tensor& last = a[a[1].isTensor() ? 1 : 0].toTensor();
  expect(a[1].isTensor() ? last.ge(0).all().item<bool>() : a[1].toDouble() >= 0);
  expect(is_ours(first.scalar_type()) && is_ours(last.scalar_type()));
  const Tensor out = at::empty(at::infer_size(first.sizes(), last.sizes()),
                               call.target.defined() ? call.target.options() : first.options());
  fill_normal(out, 0, 1, argument<MaybeGenerator>(a, 2));
  return Results{apply_formula("add", {input(a[0]), out, input(a[1])}, out)};
}

/// Gives element i the formula's result for number i of a new key's sequence.
Tensor fill_from_key(const Tensor& tensor, const char* name, double parameter,
                     const MaybeGenerator& generator) {
  const uint64_t key = Source(tensor, generator)->random64();
  const bool direct = tensor.is_contiguous() && is_ours(tensor.scalar_type());
  const Tensor out = direct ? tensor : empty_floats(tensor.sizes());
  const arithmetic::Formula& formula = formula_named(name);
  const auto constant = static_cast<float>(parameter);
  const int64_t size = out.numel();
  const Operand start = elements_of(out, 0);
  const auto fill = [&](int64_t begin, int64_t end) {
    Batch draws;
    for (int64_t first = begin * kBatch; first < end * kBatch; first += kBatch) {
      const int64_t count = std::min(kBatch, size - first);
      math().uniforms(key, first, at::divup(count, 32) * 32, draws.data());
      Operand own = start;
      own.data = static_cast<const char*>(start.data) + (first * start.step);
      run_batch(formula, count, {own, each_of(draws.data()), always(constant)});
    }
  };
  arithmetic::for_stretches(at::divup(size, kBatch), arithmetic::threads_for(32 * size), fill);
  return direct ? tensor : tensor.copy_(out);
}

Tensor bernoulli(const Tensor& tensor, double p, const MaybeGenerator& generator) {
  expect(p >= 0 && p <= 1);
  return fill_from_key(tensor, "is_below", p, generator);
}

Tensor exponential(const Tensor& tensor, double rate, const MaybeGenerator& generator) {
  expect(rate > 0);
  return fill_from_key(tensor, "exponential", rate, generator);
}

/// Fills `out` with `value(i)`, which is computed in
/// float64.
template <typename Value>
std::optional<Results> fill_range(const Tensor& out, const Value& value) {
  const Tensor values = at::empty({out.numel()}, at::kDouble);
  auto* const data = values.data_ptr<double>();
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    data[i] = value(i);
  }
  return Results{out.copy_(values.view(out.sizes()))};
}

std::optional<Results> arange(const Call& call) {
  if (!call.target.is_floating_point()) {
    return std::nullopt;
  }
  const Arguments a = call.arguments;
  Tensor out = call.target;
  // torch's kernel checks the arguments, and gives the result its size.
  const OwnKernels parts(Kernels::Torch);
  at::arange_out(out, a[0].toScalar(), a[1].toScalar(), a[2].toScalar());
  return fill_range(out, [start = a[0].toScalar().toDouble(), step = a[2].toScalar().toDouble()](
                             int64_t i) { return start + (step * static_cast<double>(i)); });
}

std::optional<Results> linspace(const Call& call) {
  const Arguments a = call.arguments;
  Tensor out = call.target;
  const int64_t count = a[2].toInt();
  expect(out.is_floating_point() && count >= 0);
  at::native::resize_output(out, out.numel() == count ? out.sizes() : at::IntArrayRef(count));
  const double start = a[0].toScalar().toDouble();
  const double end = a[1].toScalar().toDouble();
  const double step = count > 1 ? (end - start) / static_cast<double>(count - 1) : 0;
  // Each half counts from its own end, so that both ends are exact.
  return fill_range(out, [&](int64_t i) {
    return i < std::max<int64_t>(count / 2, 1) ? start + (step * static_cast<double>(i))
                                               : end - (step * static_cast<double>(count - 1 - i));
  });
}

}  // namespace

void add_random(Table& table) {
  table["uniform"] = computed_by(uniform);
  table["normal"] = {.compute = normal};
  table["exponential"] = computed_by(exponential);
  table["bernoulli"] = computed_by(bernoulli, /*checks_dtypes=*/true);
  table["bernoulli"].exact_on_integers = false;
  // With a tensor of probabilities, torch compares each with a number from its own generator.
  table["bernoulli"].is_exact = [](Arguments a) { return !a[1].isDouble(); };
  table["arange"] = {.compute = arange, .checks_dtypes = true};
  table["linspace"] = {.compute = linspace, .checks_dtypes = true, .exact_on_integers = false};
}

}  // namespace samestep::portable
