// Turns the library's errors into those that Python shows as ValueError and IndexError.
#pragma once

#include <torch/custom_class.h>
#include <torch/library.h>

#include <stdexcept>

namespace samestep::ops {

template <typename Function>
decltype(auto) translate(const Function& function) {
  try {
    return function();
  } catch (const std::invalid_argument& error) {
    throw c10::ValueError(error.what());
  } catch (const std::out_of_range& error) {
    throw c10::IndexError(error.what());
  }
}

/// `Translated<f>::call` is f, or a method with its object first, under translate().
template <auto Function>
struct Translated;

template <typename Result, typename... Args, Result (*Function)(Args...)>
struct Translated<Function> {
  static Result call(Args... args) {
    return translate([&] { return Function(std::forward<Args>(args)...); });
  }
};

template <typename Result, typename Class, typename... Args, Result (Class::*Method)(Args...)>
struct Translated<Method> {
  static Result call(const c10::intrusive_ptr<Class>& self, Args... args) {
    return translate([&] { return (self.get()->*Method)(std::forward<Args>(args)...); });
  }
};

template <typename Result, typename Class, typename... Args, Result (Class::*Method)(Args...) const>
struct Translated<Method> {
  static Result call(const c10::intrusive_ptr<Class>& self, Args... args) {
    return translate([&] { return std::invoke(Method, *self, std::forward<Args>(args)...); });
  }
};

/// Defines an op that does not depend on its arguments' devices.
template <auto Function>
void define(torch::Library& library, const char* name) {
  library.def(name, Translated<Function>::call);
}

}  // namespace samestep::ops
