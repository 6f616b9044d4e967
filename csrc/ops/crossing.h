// How the library's types cross to Python and back. An op's schema knows only a few types, so:
//
// - seeds, keys and digests are signed integers with the same bits, and an enum is its number;
// - a Group is the name of Python's process group, which is empty for a group of one;
// - a State is its JSON, a Record or a map is a dict, and a set is a list;
// - a struct is a tuple of the fields that kFields lists for it.
//
// These rules nest, so a vector of structs is a list of tuples.
#pragma once

#include <ATen/ops/empty.h>
#include <samestep/order/state.h>

#include <filesystem>
#include <map>
#include <set>

#include "base/launch.h"
#include "base/lists.h"
#include "base/record.h"
#include "distributed/collectives.h"

namespace samestep::ops {

using Integers = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;
using Text = const std::string&;

/// To let a struct cross, specialize this as a tuple of pointers to its members, as is done for
/// Launch below. A member that is left out does not reach Python, and has its default in a struct
/// that comes from there.
template <typename Struct>
inline constexpr auto kFields = nullptr;

template <>
inline constexpr auto kFields<Launch> = std::tuple(&Launch::rank, &Launch::ranks);

template <typename Value>
concept HasFields = !std::is_null_pointer_v<decltype(kFields<Value>)>;

/// Whether `Value` is one of the `Others`.
template <typename Value, typename... Others>
inline constexpr bool kAmong = (std::is_same_v<Value, Others> || ...);

/// Whether `Value` is made from `Template`, as std::vector<int> is from std::vector.
template <typename Value, template <typename...> typename Template>
inline constexpr bool kIs = false;
template <template <typename...> typename Template, typename... Args>
inline constexpr bool kIs<Template<Args...>, Template> = true;

/// This is never defined, because a Group only ever comes from Python. The declaration makes
/// Passed<Group> a string.
std::string to_python(const Group& group);

/// Converts a value to a type that a schema can name.
template <typename Value>
auto to_python(const Value& value) {
  if constexpr (kAmong<Value, uint64_t, uint16_t, int> || std::is_enum_v<Value>) {
    return static_cast<int64_t>(value);
  } else if constexpr (kAmong<Value, std::string_view, std::filesystem::path>) {
    return std::string(value);
  } else if constexpr (kAmong<Value, State>) {
    return value.to_json();
  } else if constexpr (kAmong<Value, Record>) {
    c10::Dict<std::string, std::string> dict;
    for (const Record::Field& field : value.fields()) {
      dict.insert(field.name, field.value);
    }
    return dict;
  } else if constexpr (HasFields<Value>) {
    return std::apply([&](auto... members) { return std::tuple(to_python(value.*members)...); },
                      kFields<Value>);
  } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
    return std::apply([](const auto&... items) { return std::tuple(to_python(items)...); }, value);
  } else if constexpr (kIs<Value, std::optional>) {
    return value ? std::optional(to_python(*value)) : std::nullopt;
  } else if constexpr (kIs<Value, std::map>) {
    c10::Dict<std::string, decltype(to_python(value.begin()->second))> dict;
    for (const auto& [name, item] : value) {
      dict.insert(name, to_python(item));
    }
    return dict;
  } else if constexpr (kIs<Value, std::vector> || kIs<Value, std::set>) {
    return transformed(value, [](const auto& item) { return to_python(item); });
  } else {
    return value;
  }
}

/// The type in which Python passes an argument.
template <typename Argument>
using Passed = decltype(to_python(std::declval<Argument>()));

/// Undoes to_python(). It moves from `passed`. But a string_view result points into `passed`, which
/// must then outlive it.
template <typename Argument, typename Value = std::remove_cvref_t<Argument>>
Value from_python(Passed<Value>&& passed) {
  if constexpr (kAmong<Value, Passed<Value>>) {
    return std::move(passed);
  } else if constexpr (kAmong<Value, Group>) {
    return group_named(passed);
  } else if constexpr (kAmong<Value, State>) {
    return State::from_json(passed);
  } else if constexpr (kAmong<Value, Record>) {
    Record record;
    for (const auto& field : passed) {
      record.add(field.key(), field.value());
    }
    return record;
  } else if constexpr (HasFields<Value>) {
    Value value{};
    const auto fill = [&](auto member, auto& item) {
      value.*member = from_python<decltype(value.*member)>(std::move(item));
    };
    // Fill member I of kFields from item I of the tuple, for each I.
    [&]<size_t... I>(std::index_sequence<I...>) {
      (fill(std::get<I>(kFields<Value>), std::get<I>(passed)), ...);
    }(std::make_index_sequence<std::tuple_size_v<Passed<Value>>>());
    return value;
  } else if constexpr (kIs<Value, std::pair>) {
    return {from_python<typename Value::first_type>(std::move(std::get<0>(passed))),
            from_python<typename Value::second_type>(std::move(std::get<1>(passed)))};
  } else if constexpr (kIs<Value, std::optional>) {
    return passed ? Value(from_python<typename Value::value_type>(std::move(*passed))) : Value();
  } else if constexpr (kIs<Value, std::map>) {
    Value map;
    for (const auto& entry : passed) {
      auto item = entry.value();
      map.emplace(entry.key(), from_python<typename Value::mapped_type>(std::move(item)));
    }
    return map;
  } else if constexpr (kIs<Value, std::vector> || kIs<Value, std::set>) {
    Value items;
    for (auto& item : passed) {
      items.insert(items.end(), from_python<typename Value::value_type>(std::move(item)));
    }
    return items;
  } else {
    return static_cast<Value>(passed);
  }
}

/// Python's None for a missing tensor is an undefined tensor in C++.
inline Tensors or_undefined(const std::vector<std::optional<at::Tensor>>& tensors) {
  return transformed(tensors, [](const auto& tensor) { return tensor.value_or(at::Tensor()); });
}

/// The values as an int64 tensor. Long results cross in this form, because Python turns a tensor
/// into a list far faster than it receives a long list from an op.
inline at::Tensor tensor_of(const Integers& values) {
  at::Tensor out = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, out.data_ptr<int64_t>());
  return out;
}

}  // namespace samestep::ops
