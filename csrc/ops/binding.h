// How the files in this folder give C++ functions and objects to Python. Every op and method names
// its arguments, and python/samestep/_native.py declares the same names with their Python types.
#pragma once

// g++ raises this inside torch, where an argument is a tuple of more than three items.
#pragma GCC diagnostic ignored "-Warray-bounds"

#include <torch/custom_class.h>
#include <torch/library.h>

#include "base/error.h"
#include "ops/crossing.h"

namespace samestep::ops {

/// Calls `function`, and turns the library's errors into those that torch shows in Python as
/// TypeError, ValueError and IndexError. torch would show each of them as a RuntimeError.
template <typename Function>
decltype(auto) translate(const Function& function) {
  try {
    return function();
  } catch (const WrongType& error) {
    throw c10::TypeError(error.what());
  } catch (const std::invalid_argument& error) {
    throw c10::ValueError(error.what());
  } catch (const std::out_of_range& error) {
    throw c10::IndexError(error.what());
  }
}

/// Calls `function` for Python, and converts its result and its errors.
template <typename Function>
auto for_python(const Function& function) {
  if constexpr (std::is_void_v<decltype(function())>) {
    translate(function);
  } else {
    return to_python(translate(function));
  }
}

/// Registers `function` as the op with this `schema`, for all devices. Its arguments and result are
/// converted as crossing.h describes. An op that returns a Handle gives its Class's name as
/// `returns`, and leaves the result out of the schema.
template <typename Function>
void define(torch::Library& library, std::string schema, Function function, Text returns = "") {
  schema += returns.empty() ? "" : " -> __torch__.torch.classes.samestep." + returns;
  // Passing the function through std::function is what deduces the types of its arguments.
  [&]<typename Result, typename... Args>(std::function<Result(Args...)> call) {
    library.def(schema.c_str(), [call](Passed<Args>... args) {
      return for_python([&] { return call(from_python<Args>(args)...); });
    });
  }(std::function(function));
}

/// A C++ object that Python holds.
template <typename Value>
struct Handle final : torch::CustomClassHolder {
  template <typename... Args>
  explicit Handle(Args&&... args) : value{std::forward<Args>(args)...} {}
  Value value;
};

/// Constructs a `Value` from `args`, for Python to hold.
template <typename Value, typename... Args>
c10::intrusive_ptr<Handle<Value>> handle(Args&&... args) {
  return c10::make_intrusive<Handle<Value>>(std::forward<Args>(args)...);
}

/// handle() with fixed argument types, which makes it a function that define() can take.
template <typename Value, typename... Args>
// NOLINTNEXTLINE(performance-unnecessary-value-param): it misses the move of a parameter pack.
inline constexpr auto handle_of = [](Args... args) { return handle<Value>(std::move(args)...); };

/// Declares the Python class of a Handle<Value>. It must be declared before any op that returns
/// one, since that op's schema names it.
template <typename Value>
class Class {
 public:
  explicit Class(Text name) : class_("samestep", name) {}

  /// Adds a method. `function` is a member of `Value`, or takes the object as its first argument.
  /// `names` are the names of its other arguments.
  template <typename Result, typename Self, typename... Args, typename... Names>
  Class& method(Text name, Result (*function)(Self, Args...), Names... names) {
    return add<Args...>(name, function, {torch::arg(names)...});
  }
  template <typename Result, typename... Args, typename... Names>
  Class& method(Text name, Result (Value::*function)(Args...), Names... names) {
    return add<Args...>(name, function, {torch::arg(names)...});
  }
  template <typename Result, typename... Args, typename... Names>
  Class& method(Text name, Result (Value::*function)(Args...) const, Names... names) {
    return add<Args...>(name, function, {torch::arg(names)...});
  }

 private:
  template <typename... Args, typename Function>
  Class& add(Text name, Function function, std::initializer_list<torch::arg> names) {
    auto call = [function](const c10::intrusive_ptr<Handle<Value>>& self, Passed<Args>... args) {
      return for_python(
          [&] { return std::invoke(function, self->value, from_python<Args>(args)...); });
    };
    class_.def(name, std::move(call), "", names);
    return *this;
  }

  torch::class_<Handle<Value>> class_;
};

/// Declares the Class of orders, which two files name, unless that is done already.
void declare_orders();

}  // namespace samestep::ops
