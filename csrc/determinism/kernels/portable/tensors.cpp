#include "determinism/kernels/portable/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

#include <numeric>
#include <span>

#include "base/threads.h"
#include "determinism/kernels/arithmetic/host.h"

int samestep::arithmetic::available_threads() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void samestep::arithmetic::run_on_threads(int threads, void (*work)(const void*, int),
                                          const void* context) {
  samestep::for_stretches(at::detail::empty_cpu({threads}, at::kByte), 1,
                          [&](int64_t begin, int64_t end) {
                            for (int64_t i = begin; i < end; ++i) {
                              work(context, static_cast<int>(i));
                            }
                          });
}

namespace samestep::portable {
namespace {

/// The dimensions of a tensor, from the one with the longest stride to the one with the shortest.
Integers in_memory_order(const Tensor& tensor) {
  Integers order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return tensor.stride(d); });
  return order;
}

/// Describes `x` to the arithmetic, if it is dense and has its reduced dimensions in their
/// sequence.
std::optional<arithmetic::Sums> layout_of_sums(const Tensor& x, const Integers& order,
                                               Dimensions reduced) {
  // From the inside out, these are the run, the columns, the pieces and the outer size.
  std::array<int64_t, 4> sizes = {1, 1, 1, 1};
  size_t part = 0;
  int64_t stride = 1;
  int64_t last_reduced = x.dim();
  for (const int64_t d : order | std::views::reverse) {
    if (x.size(d) == 1) {
      continue;
    }
    part += reduced[d] == (part % 2 == 0) ? 0 : 1;
    if (part == sizes.size() || x.stride(d) != stride || (reduced[d] && d > last_reduced)) {
      return std::nullopt;
    }
    last_reduced = reduced[d] ? d : last_reduced;
    sizes.at(part) *= x.size(d);
    stride *= x.size(d);
  }
  return arithmetic::Sums{
      .outer = sizes[3], .pieces = sizes[2], .columns = sizes[1], .run = sizes[0]};
}

}  // namespace

const arithmetic::Arithmetic& math() {
  static const arithmetic::Arithmetic& chosen = []() -> const arithmetic::Arithmetic& {
#ifdef __x86_64__
    // The variable can make torch claim instructions that the CPU lacks.
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512" && __builtin_cpu_supports("avx512dq")) {
      return arithmetic::avx512;
    }
    if (capability.starts_with("AVX") && __builtin_cpu_supports("avx2")) {
      return arithmetic::avx2;
    }
    // Without that instruction, products take tens of times as long.
    return __builtin_cpu_supports("fma") ? arithmetic::fma3 : arithmetic::plain;
#elif defined(__aarch64__)
    return arithmetic::neon;
#else
    return arithmetic::plain;
#endif
  }();
  return chosen;
}

Tensor empty_floats(at::IntArrayRef sizes, at::MemoryFormat format) {
  Tensor tensor = at::detail::empty_cpu(sizes, at::kFloat, /*pin_memory=*/false, format);
  prefer_huge_pages(tensor);
  return tensor;
}

void prefer_huge_pages(const Tensor& fresh) {
  constexpr uintptr_t kHugePage = 1 << 21;
  if (fresh.nbytes() >= 2 * kHugePage) {
    char* const data = static_cast<char*>(fresh.data_ptr());
    const uintptr_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
    madvise(data + skipped, (fresh.nbytes() - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

arithmetic::Axis axis_of(const Tensor& tensor, int64_t begin, int64_t end) {
  arithmetic::Axis axis;
  for (int64_t d = begin; d < end; ++d) {
    axis = axis.then(tensor.size(d), tensor.stride(d));
  }
  return axis;
}

arithmetic::Matrices matrices_of(const Tensor& tensor, int64_t batch, int64_t rows) {
  return {.data = floats_of(tensor),
          .batch = axis_of(tensor, 0, batch),
          .rows = axis_of(tensor, batch, batch + rows),
          .columns = axis_of(tensor, batch + rows, tensor.dim())};
}

void copy_floats(const Tensor& to, const Tensor& from) {
  Integers order = in_memory_order(to);
  std::erase_if(order, [&](int64_t d) { return to.size(d) == 1; });
  const auto along = std::ranges::find(order, 1, [&](int64_t d) { return from.stride(d); });
  if (to.numel() < 256 || along == order.end() ||
      order.size() > arithmetic::Axis::kMostDimensions) {
    to.copy_(from);
    return;
  }
  // The columns are adjacent in `to`, and the rows in `from` too unless the columns are.
  const auto columns = along + 1 == order.end() ? along : along + 1;
  const int64_t column_stride = columns == along ? INT64_MAX : from.stride(order.back());
  const auto rows = std::stable_partition(
      order.begin(), columns, [&](int64_t d) { return from.stride(d) > column_stride; });
  const auto described = [&](const Tensor& tensor) {
    arithmetic::Matrices matrices{.data = floats_of(tensor)};
    for (auto d = order.begin(); d != order.end(); ++d) {
      arithmetic::Axis& inner = d < columns ? matrices.rows : matrices.columns;
      arithmetic::Axis& axis = d < rows ? matrices.batch : inner;
      axis = axis.then(tensor.size(*d), tensor.stride(*d));
    }
    return matrices;
  };
  math().copy(described(from), described(to));
}

Tensor dense_floats(const Tensor& tensor, at::MemoryFormat format) {
  Tensor floats = widened(tensor);
  if (floats.is_contiguous(format)) {
    return floats;
  }
  Tensor dense = empty_floats(tensor.sizes(), format);
  copy_floats(dense, floats);
  return dense;
}

const arithmetic::Formula& formula_named(const char* name) {
  static const auto* const by_name = [] {
    auto* all = new std::unordered_map<std::string_view, const arithmetic::Formula*>();
    for (int64_t i = 0; math().formula(i) != nullptr; ++i) {
      (*all)[math().formula(i)->name] = math().formula(i);
    }
    return all;
  }();
  return *by_name->at(name);
}

arithmetic::Element element_of(at::ScalarType dtype) {
  using arithmetic::Element;
  expect(is_ours(dtype));
  const Element half = dtype == at::kHalf ? Element::Half : Element::BFloat16;
  return dtype == at::kFloat ? Element::Float : half;
}

void run_formula(const arithmetic::Formula& formula, at::TensorIteratorBase& iterator,
                 c10::ArrayRef<Input> inputs) {
  TORCH_INTERNAL_ASSERT(std::ssize(inputs) >= formula.arguments);
  using Operands = std::array<arithmetic::Operand, arithmetic::kMostArguments + 1>;
  Operands all = {};
  c10::SmallVector<size_t, 8> tensors = {0};
  for (size_t i = 0; i < inputs.size(); ++i) {
    all.at(i + 1).data = &inputs[i].constant;
    if (inputs[i].tensor.defined()) {
      tensors.push_back(i + 1);
    }
  }
  for (size_t t = 0; t < tensors.size(); ++t) {
    all[tensors[t]].element = element_of(iterator.dtype(static_cast<int64_t>(t)));
  }
  const auto loop = [&](char** data, const int64_t* strides, int64_t count, int64_t rows) {
    Operands own = all;
    for (size_t t = 0; t < tensors.size(); ++t) {
      own[tensors[t]].data = data[t];
      own[tensors[t]].step = strides[t];
      own[tensors[t]].row_step = strides[tensors.size() + t];
    }
    math().apply(formula, own.data(), count, rows);
  };
  iterator.for_each(at::TensorIteratorBase::loop2d_t(loop), /*grain_size=*/16384);
}

Tensor apply_formula(const char* name, c10::ArrayRef<Input> inputs, const Tensor& out) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).add_output(out);
  if (!out.defined()) {
    config.declare_static_dtype_and_device(at::kFloat, at::kCPU);
  }
  for (const Input& input : inputs) {
    if (input.tensor.defined()) {
      config.add_const_input(input.tensor);
    }
  }
  at::TensorIterator iterator = config.build();
  run_formula(formula_named(name), iterator, inputs);
  return out.defined() ? out : iterator.output();
}

Tensor all_sums(arithmetic::Sums sums) {
  Tensor result;
  while (true) {
    const int64_t blocks = at::divup(sums.pieces * sums.run, arithmetic::kSumBlock);
    const Tensor parts = empty_floats({sums.outer, blocks * sums.columns});
    math().sum_blocks(sums, floats_of(parts));
    result = parts;
    if (blocks == 1) {
      return result;
    }
    sums = {.outer = sums.outer, .pieces = blocks, .columns = sums.columns, .x = floats_of(result)};
  }
}

namespace {

/// all_sums() in float64.
Tensor all_wide_sums(const arithmetic::Sums& sums) {
  const int64_t blocks = at::divup(sums.pieces * sums.run, arithmetic::kSumBlock);
  const Tensor parts = at::detail::empty_cpu({sums.outer, blocks, sums.columns}, at::kDouble);
  math().wide_sum_blocks(sums, parts.data_ptr<double>());
  return blocks == 1 ? parts : parts.cumsum(1).select(1, -1).clone(at::MemoryFormat::Contiguous);
}

/// sums_of() in float32 or float64.
Tensor sums_in(at::ScalarType dtype, Term term, const Tensor& x, Dimensions reduced,
               const Tensor& centers, const Tensor& y) {
  Integers shape = x.sizes().vec();
  for (int64_t d = 0; d < x.dim(); ++d) {
    shape[d] = reduced[d] ? 1 : shape[d];
  }
  if (x.numel() == 0) {
    return at::zeros(shape, dtype);
  }
  Tensor terms = widened(x);
  Integers order = in_memory_order(terms);
  std::optional<arithmetic::Sums> sums = layout_of_sums(terms, order, reduced);
  const auto dense_in = [&](const Integers& wanted) {
    Integers strides(wanted.size());
    int64_t stride = 1;
    for (const int64_t d : wanted | std::views::reverse) {
      strides[d] = std::exchange(stride, stride * x.size(d));
    }
    return Tensor(at::detail::empty_strided_cpu(x.sizes(), strides, at::kFloat));
  };
  if (!sums) {
    std::ranges::sort(order, {},
                      [&](int64_t d) { return std::pair<bool, int64_t>(reduced[d], d); });
    const Tensor copy = dense_in(order);
    copy_floats(copy, terms);
    terms = copy;
    sums = layout_of_sums(terms, order, reduced);
  }
  Tensor factors = y.defined() ? widened(y) : y;
  if (y.defined() && !factors.permute(order).is_contiguous()) {
    const Tensor copy = dense_in(order);
    copy_floats(copy, factors);
    factors = copy;
  }
  // The sums, and their centers, lie in the sequence in which the terms do.
  const Tensor own_centers = centers.defined() ? centers.permute(order).contiguous() : centers;
  arithmetic::Sums work = sums.value_or(arithmetic::Sums());
  work.term = term;
  work.x = floats_of(terms);
  work.y = y.defined() ? floats_of(factors) : nullptr;
  work.centers = centers.defined() ? floats_of(own_centers) : nullptr;
  const Tensor flat = dtype == at::kFloat ? all_sums(work) : all_wide_sums(work);
  std::erase_if(order, [&](int64_t d) { return shape[d] == 1; });
  if (std::ranges::is_sorted(order)) {
    return flat.resize_(shape);
  }
  Integers strides(shape.size(), 1);
  int64_t stride = 1;
  for (const int64_t d : order | std::views::reverse) {
    strides[d] = std::exchange(stride, stride * shape[d]);
  }
  return flat.as_strided(shape, strides).clone(at::MemoryFormat::Contiguous);
}

}  // namespace

Tensor sums_of(Term term, const Tensor& x, Dimensions reduced, const Tensor& centers,
               const Tensor& y) {
  return sums_in(at::kFloat, term, x, reduced, centers, y);
}

Tensor wide_sums_of(Term term, const Tensor& x, Dimensions reduced, const Tensor& centers,
                    const Tensor& y) {
  return sums_in(at::kDouble, term, x, reduced, centers, y);
}

Tensor wide_roots(const Tensor& x) {
  Tensor roots = x.to(at::kDouble).clone(at::MemoryFormat::Contiguous);
  for (double& number : std::span(roots.data_ptr<double>(), roots.numel())) {
    number = std::sqrt(number);
  }
  return roots;
}

Moments::Moments(const Tensor& x, Dimensions reduced) {
  const Tensor sums = wide_sums_of(Term::Value, x, reduced);
  count = static_cast<double>(x.numel()) / static_cast<double>(sums.numel());
  const Tensor exact = sums.div(count);
  mean = exact.to(at::kFloat);
  // The deviations are taken from the rounded mean, which adds this much to their squares.
  const Tensor missed = exact.sub(mean);
  squares = wide_sums_of(Term::Square, x, reduced, mean).sub_(missed.mul(missed).mul_(count));
}

Tensor total_of(const Tensor& x) {
  return sums_of(Term::Value, x, Dimensions().set()).resize_({});
}

}  // namespace samestep::portable
