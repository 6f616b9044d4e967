// How the library's types cross to Python and back. An op's schema knows only a few types, so:
//
// - seeds, keys and digests are signed integers with the same bits;
// - a Group is the name of Python's process group, which is empty for a group of one;
// - a State is its JSON, and a Record is a dict of strings;
// - a plain struct in a result is a tuple of its fields.
#pragma once

#include <ATen/ops/empty.h>

#include <filesystem>
#include <map>

#include "base/record.h"
#include "distributed/collectives.h"
#include "order/plan.h"
#include "order/progress.h"
#include "runtime/launch.h"

namespace samestep::ops {

using Integers = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;
using Text = const std::string&;
using Texts = c10::Dict<std::string, std::string>;
using NamedTensors = c10::Dict<std::string, at::Tensor>;

template <typename Value>
std::map<std::string, Value> map_of(const c10::Dict<std::string, Value>& dict) {
  std::map<std::string, Value> map;
  for (const auto& entry : dict) {
    map.emplace(entry.key(), entry.value());
  }
  return map;
}

template <typename Value>
c10::Dict<std::string, Value> dict_of(const std::map<std::string, Value>& map) {
  c10::Dict<std::string, Value> dict;
  for (const auto& [name, value] : map) {
    dict.insert(name, value);
  }
  return dict;
}

/// Whether `Value` is one of the `Others`.
template <typename Value, typename... Others>
inline constexpr bool kAmong = (std::is_same_v<Value, Others> || ...);

/// The type in which Python passes an argument.
template <typename Argument, typename Value = std::remove_cvref_t<Argument>>
using Passed = std::conditional_t<
    kAmong<Value, Group, State, std::string_view, std::filesystem::path>, std::string,
    std::conditional_t<kAmong<Value, uint64_t, int> || std::is_enum_v<Value>, int64_t,
                       std::conditional_t<kAmong<Value, Record>, Texts, Value>>>;

/// Converts an argument from the type in which Python passed it. It may move from `passed`, and the
/// result may refer to it, as a string_view does.
template <typename Argument, typename Value = std::remove_cvref_t<Argument>>
Value from_python(Passed<Argument>& passed) {
  if constexpr (kAmong<Value, Group>) {
    return group_named(passed);
  } else if constexpr (kAmong<Value, State>) {
    return State::from_json(passed);
  } else if constexpr (kAmong<Value, Record>) {
    Record record;
    for (const auto& field : passed) {
      record.add(field.key(), field.value());
    }
    return record;
  } else {
    return static_cast<Value>(std::move(passed));
  }
}

/// Converts a result to a type that a schema can name. Other types go through unchanged.
template <typename Value>
auto to_python(const Value& value) {
  if constexpr (kAmong<Value, uint64_t, uint16_t, int> || std::is_enum_v<Value>) {
    return static_cast<int64_t>(value);
  } else if constexpr (kAmong<Value, State>) {
    return value.to_json();
  } else if constexpr (kAmong<Value, std::optional<Leg>, std::optional<Launch>>) {
    return value ? std::optional(to_python(*value)) : std::nullopt;
  } else if constexpr (kAmong<Value, Cursor>) {
    return std::tuple(value.epoch, value.position);
  } else if constexpr (kAmong<Value, Leg>) {
    return std::tuple(value.id, to_python(value.seed), value.epoch, value.start);
  } else if constexpr (kAmong<Value, Layout>) {
    return std::tuple(value.batch_size, value.slots, value.ranks, value.rank,
                      to_python(value.tail));
  } else if constexpr (kAmong<Value, Launch>) {
    return std::tuple(value.rank, value.ranks);
  } else {
    return value;
  }
}

/// The values as an int64 tensor. Long results cross in this form, because Python turns a tensor
/// into a list far faster than it receives a long list from an op.
inline at::Tensor tensor_of(const Integers& values) {
  at::Tensor out = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, out.data_ptr<int64_t>());
  return out;
}

}  // namespace samestep::ops
