// Named values and tensors under one prefix of a checkpoint's entries.
#pragma once

#include <samestep/train/checkpoint.h>

#include <ranges>

#include "checkpoint/entries.h"

namespace samestep {

void put_value(Entries& entries, const std::string& name, const Value& value);

/// Throws std::invalid_argument if it is missing, or is of a kind that only Python has.
Value get_value(const Entries& entries, const std::string& name);

/// Moves the fields of a struct to or from entries, so that one list of them serves both ways.
class Fields {
 public:
  Fields(Entries& entries, std::string prefix, bool saving)
      : entries_(entries), prefix_(std::move(prefix)), saving_(saving) {}

  bool saving() const { return saving_; }
  Fields under(const std::string& name) const { return {entries_, prefix_ + name + "/", saving_}; }
  /// Loaded tensors go to this parameter's device.
  void belong_to(at::Tensor parameter) { parameter_ = std::move(parameter); }

  template <typename Plain>
  void operator()(const std::string& name, Plain& value) {
    if (saving_) {
      put_value(entries_, prefix_ + name, value);
      return;
    }
    const Value loaded = get_value(entries_, prefix_ + name);
    const Plain* typed = std::get_if<Plain>(&loaded);
    check(typed != nullptr, name, "has another type");
    value = *typed;
  }

  /// An undefined tensor is left out.
  void operator()(const std::string& name, at::Tensor& tensor);
  /// For a tensor that has its parameter's shape.
  void like_parameter(const std::string& name, at::Tensor& tensor);

  template <typename Inner>
  void operator()(const std::string& name, std::optional<Inner>& value) {
    bool present = value.has_value();
    (*this)(name + "/present", present);
    value = present ? std::optional(value.value_or(Inner{})) : std::nullopt;
    if (value) {
      (*this)(name, *value);
    }
  }

  void operator()(const std::string& name, std::tuple<double, double>& pair) {
    (*this)(name + "/0", std::get<0>(pair));
    (*this)(name + "/1", std::get<1>(pair));
  }

  /// For a vector or a deque of tensors.
  template <std::ranges::range List>
    requires std::is_same_v<typename List::value_type, at::Tensor>
  void operator()(const std::string& name, List& tensors) {
    int64_t size = std::ssize(tensors);
    (*this)(name + "/size", size);
    check(size >= 0 && size <= (1 << 20), name, "has too many items");
    tensors.resize(static_cast<size_t>(size));
    for (size_t i = 0; i < tensors.size(); ++i) {
      (*this)(name + "/" + std::to_string(i), tensors[i]);
    }
  }

  /// Saves the value, or throws unless the saved one equals it.
  template <typename Plain>
  void expect(const std::string& name, const Plain& own) {
    Plain saved = own;
    (*this)(name, saved);
    if (saved != own) {
      check(false, name, c10::str("is ", saved, ", and this run's is ", own));
    }
  }

  void check(bool fits, const std::string& name, const std::string& problem) const;

 private:
  Entries& entries_;
  std::string prefix_;
  bool saving_;
  at::Tensor parameter_;
};

/// Saves the optimizer; or checks the entries, and returns the step that puts them in place.
std::function<void()> transfer_optimizer(Fields fields, torch::optim::Optimizer& optimizer);

}  // namespace samestep
