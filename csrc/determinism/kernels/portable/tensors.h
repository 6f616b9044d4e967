// Hands tensors to the arithmetic. The kernels are written in terms of these functions.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/TensorOperators.h>

#include <variant>

#include "determinism/kernels/arithmetic/arithmetic.h"
#include "determinism/kernels/portable/table.h"

namespace samestep::portable {

using arithmetic::Term;

/// The arithmetic for the widest vectors that torch uses here, so ATEN_CPU_CAPABILITY narrows both.
const arithmetic::Arithmetic& math();

/// Whether the portable kernels compute with this dtype.
inline bool is_ours(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

/// The tensor in float32, which may be the tensor itself.
inline Tensor widened(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat ? tensor : tensor.to(at::kFloat);
}

/// The float32 tensor in the dtype of `like`.
inline Tensor rounded_as(const Tensor& tensor, const Tensor& like) {
  return !tensor.defined() || tensor.dtype() == like.dtype() ? tensor : tensor.to(like.dtype());
}

/// The data of a float32 tensor. The arithmetic's structures do not tell inputs from outputs, and
/// asking for mutable data would copy a tensor that is shared until it is written.
inline float* floats_of(const Tensor& tensor) {
  return const_cast<float*>(tensor.const_data_ptr<float>());
}

Tensor empty_floats(at::IntArrayRef sizes, at::MemoryFormat format = at::MemoryFormat::Contiguous);

/// Asks the system for huge pages for a large new tensor that is about to be filled, as NumPy does.
/// Faulting in small pages can take longer than computing their contents.
void prefer_huge_pages(const Tensor& fresh);

/// Copies between float32 tensors of one shape. It is faster than copy_() where that transposes.
void copy_floats(const Tensor& to, const Tensor& from);

/// The tensor in float32 and in this memory format, which may be the tensor itself.
Tensor dense_floats(const Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous);

/// The dimensions from `begin` to `end`, as one axis.
arithmetic::Axis axis_of(const Tensor& tensor, int64_t begin, int64_t end);

/// A float32 tensor as matrices. Its first `batch` dimensions number them, the next `rows` make up
/// their rows, and the others their columns.
arithmetic::Matrices matrices_of(const Tensor& tensor, int64_t batch, int64_t rows = 1);

/// The formula of this name in arithmetic/formulas.h.
const arithmetic::Formula& formula_named(const char* name);

arithmetic::Element element_of(at::ScalarType dtype);

/// A formula's argument: a tensor of one of our dtypes, or a constant.
struct Input {
  Input(Tensor value) : tensor(std::move(value)) {}             // NOLINT(*-explicit-*)
  Input(double value) : constant(static_cast<float>(value)) {}  // NOLINT(*-explicit-*)

  Tensor tensor;
  float constant = 0;
};

/// Applies a formula. The iterator has the result, and then the tensors among the inputs.
void run_formula(const arithmetic::Formula& formula, at::TensorIteratorBase& iterator,
                 c10::ArrayRef<Input> inputs);

/// Applies a formula to inputs that are broadcast together. The result is written to `out`, which
/// may be one of them, or to a new float32 tensor.
Tensor apply_formula(const char* name, c10::ArrayRef<Input> inputs, const Tensor& out = {});

/// The dimensions to sum over.
using Dimensions = std::bitset<64>;

/// The float32 sums of a term over the `reduced` dimensions of `x`, which keep the size 1. The
/// terms are taken in the sequence of their indices, however they lie in memory. `y` has the shape
/// of `x`, and `centers` that of the result.
Tensor sums_of(Term term, const Tensor& x, Dimensions reduced, const Tensor& centers = {},
               const Tensor& y = {});

/// The same in float64, for the statistics that torch computes in that. The sums of the blocks are
/// added in their sequence.
Tensor wide_sums_of(Term term, const Tensor& x, Dimensions reduced, const Tensor& centers = {},
                    const Tensor& y = {});

/// The square roots in float64. torch's own are not rounded correctly on every CPU.
Tensor wide_roots(const Tensor& x);

/// The statistics of a tensor over some dimensions, which keep the size 1.
struct Moments {
  Moments(const Tensor& x, Dimensions reduced);

  double count;
  /// In float32.
  Tensor mean;
  /// The sum of the squared deviations from the mean, in float64.
  Tensor squares;
};

/// Finishes the sums, and returns them as [outer][columns].
Tensor all_sums(arithmetic::Sums sums);

/// The float32 sum of all elements, without dimensions.
Tensor total_of(const Tensor& x);

}  // namespace samestep::portable
