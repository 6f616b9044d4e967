// Stores C++ values and the fields of structs as a checkpoint's entries, and reads them back.
#pragma once

#include <samestep/train/checkpoint/checkpoint.h>

#include <ranges>

#include "train/checkpoint/entries.h"

namespace samestep {

/// Stores a tensor as a tensor entry, and any other value as JSON in the form that Python reads.
void put_value(Entries& entries, const std::string& name, const Value& value);

/// Returns the value that a JSON node stands for, or nothing if Value has no type for it.
std::optional<Value> decode_value(const std::string& json, const Entries& entries);

/// Returns the value of the entry `name`. Throws std::invalid_argument if it is missing, or is of a
/// kind that only Python can read.
Value get_value(const Entries& entries, const std::string& name);

/// Returns the values of the entries right below `prefix`, which ends in '/'. An entry with a
/// further '/' in its name is a part of a value that Python saved, and not a value itself.
Values values_below(const Entries& entries, const std::string& prefix);

/// Saves or loads the fields of a struct under one prefix. `fields(name, value)` stores the value
/// when saving, and overwrites it when loading. So one list of a struct's fields serves both
/// directions, and they cannot drift apart. Loading throws std::invalid_argument if a field is
/// missing or does not fit.
class Fields {
 public:
  Fields(Entries& entries, std::string prefix, bool saving)
      : entries_(entries), prefix_(std::move(prefix)), saving_(saving) {}

  bool saving() const { return saving_; }

  /// Returns the fields one level down, whose entries start with `name` and a '/'.
  Fields under(const std::string& name) const {
    Fields below = *this;
    below.prefix_ += name + "/";
    return below;
  }

  /// Returns fields that check all that a load does, but give meta tensors and read no contents.
  Fields trial() const {
    Fields same = *this;
    same.trial_ = true;
    return same;
  }

  /// Names the parameter that the tensors among these fields belong to. Loaded tensors go to its
  /// device, so this must be called before any is loaded.
  void belong_to(at::Tensor parameter) { parameter_ = std::move(parameter); }

  /// Transfers a value of one of the types in Value.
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

  /// Transfers a tensor that may be undefined or sparse. An undefined one is only recorded as
  /// absent, and loading it leaves `tensor` as it is.
  void operator()(const std::string& name, at::Tensor& tensor);

  /// Transfers a tensor that has its parameter's dtype and shape, such as a momentum buffer.
  void like_parameter(const std::string& name, at::Tensor& tensor);

  /// Transfers whether there is a value, and then the value if there is one.
  template <typename Inner>
  void operator()(const std::string& name, std::optional<Inner>& value) {
    bool present = value.has_value();
    (*this)(name + "/present", present);
    value = present ? std::optional(value.value_or(Inner{})) : std::nullopt;
    if (value) {
      (*this)(name, *value);
    }
  }

  /// Transfers a pair, such as Adam's betas.
  void operator()(const std::string& name, std::tuple<double, double>& pair) {
    (*this)(name + "/0", std::get<0>(pair));
    (*this)(name + "/1", std::get<1>(pair));
  }

  /// Transfers a vector or a deque of tensors. The size is limited, so that a wrong one in a file
  /// cannot cause a huge allocation.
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

  /// Handles a value that a load cannot change, such as the number of parameters. Saving stores
  /// `own`, and loading throws unless the saved value equals it.
  template <typename Plain>
  void expect(const std::string& name, const Plain& own) {
    Plain saved = own;
    (*this)(name, saved);
    check(saved == own, name, text("is {}, and this run's is {}", saved, own));
  }

  /// Throws std::invalid_argument unless `fits`. `problem` completes a sentence about the field.
  void check(bool fits, const std::string& name, const std::string& problem) const;

 private:
  Entries& entries_;
  std::string prefix_;
  bool saving_;
  bool trial_ = false;
  at::Tensor parameter_;
};

/// When saving, stores the optimizer's options and its data for each parameter. When loading, only
/// checks them, and returns the function that reads them into the optimizer. Throws
/// std::invalid_argument if they do not fit, or if the optimizer is not one of LibTorch's own.
std::function<void()> transfer_optimizer(const Fields& fields, torch::optim::Optimizer& optimizer);

/// Does the same for a scheduler's count of steps. `saveable` tells that the object saves any
/// fields of a subclass itself.
std::function<void()> transfer_scheduler(Fields fields, torch::optim::LRScheduler& scheduler,
                                         bool saveable);

}  // namespace samestep
