// Finds the tensors in a sample or a batch of any type. Nothing here is API.
#pragma once

#include <samestep/data/loader/loader_base.h>

#include <ranges>
#include <tuple>

namespace samestep::detail {

/// A torch::data::Example, with or without a target.
template <typename Value>
concept IsExample = requires(Value value) {
  typename Value::TargetType;
  value.data;
};

/// A std::optional, or the like.
template <typename Value>
concept IsOptional = requires(Value value) { value.has_value(), *value; };

/// Calls `visitor` on each tensor in a batch. It looks into examples, containers, optionals,
/// tuples, and any type with a member `for_each_tensor(visitor)`, and skips everything else.
template <typename Value>
void visit_tensors(Value& value, const TensorVisitor& visitor) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    visitor(value);
  } else if constexpr (requires { value.for_each_tensor(visitor); }) {
    value.for_each_tensor(visitor);
  } else if constexpr (IsExample<Value>) {
    visit_tensors(value.data, visitor);
    if constexpr (requires { value.target; }) {
      visit_tensors(value.target, visitor);
    }
  } else if constexpr (IsOptional<Value>) {
    if (value.has_value()) {
      visit_tensors(*value, visitor);
    }
  } else if constexpr (std::ranges::range<Value>) {
    // A range of numbers holds no tensor. A range whose items have its own type, such as a path,
    // would recurse without end.
    if constexpr (std::is_class_v<std::ranges::range_value_t<Value>> &&
                  !std::is_same_v<std::ranges::range_value_t<Value>, std::remove_const_t<Value>>) {
      for (auto&& item : value) {
        visit_tensors(item, visitor);
      }
    }
  } else if constexpr (requires { sizeof(std::tuple_size<Value>); }) {
    std::apply([&](auto&... items) { (visit_tensors(items, visitor), ...); }, value);
  }
}

}  // namespace samestep::detail
