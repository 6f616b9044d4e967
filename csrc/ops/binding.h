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

/// Calls `function` for Python, and converts its result. It turns the library's errors into those
/// that torch shows as TypeError, ValueError and IndexError, or else all would be RuntimeErrors.
template <typename Function>
auto for_python(const Function& function) try {
  if constexpr (std::is_void_v<decltype(function())>) {
    function();
  } else {
    return to_python(function());
  }
} catch (const WrongType& error) {
  throw c10::TypeError(error.what());
} catch (const std::invalid_argument& error) {
  throw c10::ValueError(error.what());
} catch (const std::out_of_range& error) {
  throw c10::IndexError(error.what());
} catch (const FileError& error) {
  // torch has nothing that becomes an OSError, so os_errors() in Python makes one from this text.
  fail<std::runtime_error>("[Errno {}] {}", error.code, error.what());
}

/// Gives a schema that torch has inferred from a function's types its name and argument names.
inline c10::FunctionSchema named(const c10::FunctionSchema& inferred, Text name,
                                 const std::vector<std::string>& names) {
  std::vector<c10::Argument> arguments;
  for (const c10::Argument& argument : inferred.arguments()) {
    arguments.emplace_back(names.at(arguments.size()), argument.type());
  }
  return {name, "", std::move(arguments), inferred.returns()};
}

/// Registers `function` as an op for all devices. `names` are those of its arguments, which are
/// converted as crossing.h describes, and so is its result.
template <typename Function, typename... Names>
void define(torch::Library& library, Text name, Function function, Names... names) {
  // Passing the function through std::function is what deduces the types of its arguments.
  [&]<typename Result, typename... Args>(std::function<Result(Args...)> call) {
    auto kernel = [call](Passed<Args>... args) {
      return for_python([&] { return call(from_python<Args>(std::move(args))...); });
    };
    library.def(
        named(c10::inferFunctionSchemaFlattenedReturns<decltype(kernel)>(), name, {names...}),
        std::move(kernel));
  }(std::function(function));
}

/// A C++ object that Python holds.
template <typename Value>
struct Holder final : torch::CustomClassHolder {
  template <typename... Args>
  explicit Holder(Args&&... args) : value{std::forward<Args>(args)...} {}

  Value value;
};

template <typename Value>
using Handle = c10::intrusive_ptr<Holder<Value>>;

/// Constructs a `Value` from `args`, for Python to hold.
template <typename Value, typename... Args>
Handle<Value> handle(Args&&... args) {
  return c10::make_intrusive<Holder<Value>>(std::forward<Args>(args)...);
}

/// handle() with fixed argument types, which makes it a function that define() can take.
template <typename Value, typename... Args>
// NOLINTNEXTLINE(performance-unnecessary-value-param): it misses the move of a parameter pack.
inline constexpr auto handle_of = [](Args... args) { return handle<Value>(std::move(args)...); };

/// Declares the Python class of a Handle<Value>. That must come before any op or method which takes
/// or returns one, since its schema names the class.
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
    auto call = [function](const Handle<Value>& self, Passed<Args>... args) {
      return for_python([&] {
        return std::invoke(function, self->value, from_python<Args>(std::move(args))...);
      });
    };
    class_.def(name, std::move(call), "", names);
    return *this;
  }

  torch::class_<Holder<Value>> class_;
};

}  // namespace samestep::ops
