// The table that says how each op is computed portably. The other files of this folder fill it.
//
// A kernel here takes only the calls that it understands. It declines any other, and torch's kernel
// then runs. So a bad call gets torch's own error, and an odd but valid one counts as native.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <string>
#include <unordered_map>

namespace samestep::portable {

using at::Tensor;
using c10::IValue;
using Arguments = c10::ArrayRef<IValue>;
using Results = c10::SmallVector<Tensor, 4>;
using Integers = std::vector<int64_t>;
using MaybeTensor = std::optional<Tensor>;
using MaybeDtype = std::optional<at::ScalarType>;
using Pair = std::tuple<Tensor, Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

/// One call of an op, be it functional, in place or with `out`.
struct Call {
  /// The arguments of the functional form.
  Arguments arguments;
  /// The tensor that must get the first result, if there is one. A kernel may write into it and
  /// return it. Otherwise its results are copied to where they belong.
  Tensor target;
};

/// Thrown by expect().
struct Declined : std::exception {};

/// Declines the call unless `condition` holds. A kernel must not have changed anything by then. A
/// c10::Error declines too, and so does returning no results or a single undefined one, which is
/// quicker.
inline void expect(bool condition) {
  if (!condition) {
    throw Declined();
  }
}

struct Row {
  /// Tells whether torch's kernel is exact for a call on real numbers. Null stands for never.
  bool (*is_exact)(Arguments arguments) = nullptr;
  /// Our kernel, if there is one.
  std::function<std::optional<Results>(const Call& call)> compute = nullptr;
  /// Whether `compute` looks at the dtypes itself. If not, it gets only calls that have a tensor of
  /// float32, bfloat16 or float16, and no wider one.
  bool checks_dtypes = false;
  /// Whether it gets calls with complex numbers too.
  bool takes_complex = false;
  /// Tells whether a call is for our kernel whatever is in force, because it continues the work of
  /// ours.
  bool (*is_ours)(Arguments arguments) = nullptr;
  /// Whether torch's kernel is exact if all tensors hold integers.
  bool exact_on_integers = true;

  /// Whether torch's own loop is the portable kernel, since it only adds, divides or compares, in
  /// one fixed sequence. It is then run in float32, so that half precision is rounded once.
  bool is_plain_loop = false;
  /// Rewrite the arguments of such a loop, and its results.
  void (*before)(std::vector<IValue>& arguments) = nullptr;
  void (*after)(std::vector<IValue>& results) = nullptr;
};

/// The rows by the ops' names, without "aten::" and without the underscore of an op in place.
using Table = std::unordered_map<std::string, Row>;

void add_elementwise(Table& table);
void add_reductions(Table& table);
void add_products(Table& table);
void add_convolutions(Table& table);
void add_normalizations(Table& table);
void add_attention(Table& table);
void add_losses(Table& table);
void add_resizing(Table& table);
void add_plain_loops(Table& table);
void add_random(Table& table);
void add_optimizers(Table& table);
void add_lstm(Table& table);
void add_ctc(Table& table);
void add_sampling(Table& table);
void add_composed(Table& table);

/// Whether torch's kernels for this op are exact, or do nothing but call other ops.
bool is_listed_as_exact(std::string_view name);

/// Argument `i` as a `Value`. One that this overload lacks is None.
template <typename Value>
Value argument(Arguments arguments, size_t i) {
  IValue value = i < arguments.size() ? arguments[i] : IValue();
  if constexpr (std::is_same_v<Value, IValue>) {
    return value;
  } else if constexpr (std::is_same_v<Value, MaybeTensor>) {
    return value.isTensor() && value.toTensor().defined() ? value.toTensor() : MaybeTensor();
  } else {
    return std::move(value).to<Value>();
  }
}

/// A row for a kernel that takes the op's first arguments and returns its results.
template <typename Result, typename... Parameters>
Row computed_by(Result (*kernel)(Parameters...), bool checks_dtypes = false) {
  const auto compute = [kernel](const Call& call) -> std::optional<Results> {
    const auto run = [&]<size_t... I>(std::index_sequence<I...>) {
      return kernel(argument<std::remove_cvref_t<Parameters>>(call.arguments, I)...);
    };
    if constexpr (std::is_void_v<Result>) {
      run(std::index_sequence_for<Parameters...>());
      return Results();
    } else if constexpr (std::is_same_v<Result, Tensor>) {
      const Tensor result = run(std::index_sequence_for<Parameters...>());
      return result.defined() ? std::optional(Results{result}) : std::nullopt;
    } else {
      return std::apply([](const auto&... results) { return Results{results...}; },
                        run(std::index_sequence_for<Parameters...>()));
    }
  };
  return {.compute = compute, .checks_dtypes = checks_dtypes};
}

}  // namespace samestep::portable
