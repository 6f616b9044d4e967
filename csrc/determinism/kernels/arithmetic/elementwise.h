// Applies a formula to operands of any stride and element type.
#pragma once

#include "determinism/kernels/arithmetic/arithmetic.h"
#include "determinism/kernels/arithmetic/vector.h"

namespace samestep::arithmetic::SAMESTEP_NAMESPACE {

/// The float32 values of 16-bit numbers.
inline Floats widen(Element element, Shorts numbers) {
  const Words bits = __builtin_convertvector(numbers, Words);
  if (element == Element::BFloat16) {
    return bits_as<Floats>(bits << 16);
  }
  // A float16's exponent is 112 less than a float32's. One of 0 stands for multiples of 2^-24, and
  // one of 31 for infinity and NaN.
  const Ints size = bits_as<Ints>(bits & 0x7FFFU);
  const Ints normal = (size << 13) + (size >= 0x7C00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  const Floats value =
      size < 0x400 ? __builtin_convertvector(size, Floats) * 0x1p-24F : bits_as<Floats>(normal);
  return times_sign(value, bits_as<Floats>(bits << 16));
}

/// Rounds to the nearest 16-bit number, and a tie to the even one.
inline Shorts narrow(Element element, Floats x) {
  const auto bits = bits_as<Words>(x);
  if (element == Element::BFloat16) {
    const Words rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
    return __builtin_convertvector(is_nan(x) ? Words{} + 0x7FC0U : rounded, Shorts);
  }
  const Floats size = at_most(abs(x), all(65536.0F));
  const Words normal = (bits_as<Words>(size) - (112U << 23) + 0xFFFU + ((bits >> 13) & 1U)) >> 13;
  // Adding a half rounds a small number to a multiple of 2^-24, which the low bits then count.
  const Words small = bits_as<Words>(size + 0.5F) & 0x7FFU;
  const Words rounded = (size < 0x1p-14F ? small : normal) | ((bits >> 16) & 0x8000U);
  return __builtin_convertvector(is_nan(x) ? Words{} + 0x7E00U : rounded, Shorts);
}

/// Copies `count` things of kBytes each, with these steps between them.
template <int kBytes>
void copy_strided(void* to, int64_t to_step, const void* from, int64_t from_step, int64_t count) {
  if (to_step == kBytes && from_step == kBytes) {
    std::memcpy(to, from, count * kBytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<char*>(to) + (i * to_step),
                static_cast<const char*>(from) + (i * from_step), kBytes);
  }
}

/// Operands that are not adjacent floats go through buffers of this many elements.
inline constexpr int64_t kBuffered = 512;

/// Reads `count` elements of an operand, of which the first is `at`, into a buffer.
[[gnu::flatten]] inline void read_operand(const Operand& operand, const char* at, int64_t count,
                                          float* buffer) {
  if (operand.element == Element::Float) {
    copy_strided<4>(buffer, 4, at, operand.step, count);
    return;
  }
  std::array<Shorts, kBuffered / kLanes> numbers;
  if (operand.step != 2 || count % kLanes != 0) {
    numbers[(count - 1) / kLanes] = Shorts{};
    copy_strided<2>(numbers.data(), 2, at, operand.step, count);
    at = reinterpret_cast<const char*>(numbers.data());
  }
  const Element element = operand.element;
  for (int64_t i = 0; i < count; i += kLanes) {
    Shorts some;
    std::memcpy(&some, at + (2 * i), sizeof some);
    store(buffer + i, widen(element, some));
  }
}

[[gnu::flatten]] inline void write_operand(const Operand& operand, char* at, int64_t count,
                                           const float* buffer) {
  if (operand.element == Element::Float) {
    copy_strided<4>(at, operand.step, buffer, 4, count);
    return;
  }
  std::array<Shorts, kBuffered / kLanes> numbers;
  const bool fits = operand.step == 2 && count % kLanes == 0;
  char* const to = fits ? at : reinterpret_cast<char*>(numbers.data());
  for_vectors(count, [=, element = operand.element](auto place) {
    const Shorts some = narrow(element, place.of(buffer));
    std::memcpy(to + (2 * place.index), &some, sizeof some);
  });
  if (!fits) {
    copy_strided<2>(at, operand.step, numbers.data(), 2, count);
  }
}

inline void apply(const Formula& formula, const Operand* operands, int64_t count, int64_t rows) {
  // The extra vector keeps the buffers from competing for the same places in the cache.
  alignas(64) std::array<std::array<float, kBuffered + 16>, kMostArguments + 1> buffers;
  std::array<const float*, kMostArguments + 1> floats = {};
  std::array<int64_t, kMostArguments + 1> masks = {};
  const auto is_direct = [&](int j) {
    return operands[j].element == Element::Float && operands[j].step == 4;
  };
  int64_t stretch = count;
  for (int j = 0; j <= formula.arguments; ++j) {
    masks[j] = j > 0 && operands[j].step == 0 ? 0 : -1;
    stretch = is_direct(j) || masks[j] == 0 ? stretch : kBuffered;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < count; first += stretch) {
      const int64_t length = least(stretch, count - first);
      const auto start = [&](int j) {
        return static_cast<const char*>(operands[j].data) + (row * operands[j].row_step) +
               (first * operands[j].step);
      };
      for (int j = 0; j <= formula.arguments; ++j) {
        float* buffer = buffers[j].data();
        floats[j] = is_direct(j) ? reinterpret_cast<const float*>(start(j)) : buffer;
        if (masks[j] == 0 && operands[j].element == Element::Float) {
          store(buffer, all(*reinterpret_cast<const float*>(start(j))));
        } else if (j > 0 && !is_direct(j)) {
          read_operand(operands[j], start(j), masks[j] == 0 ? kLanes : length, buffer);
        }
      }
      formula.run(const_cast<float*>(floats[0]), &floats[1], &masks[1], length);
      if (!is_direct(0)) {
        write_operand(operands[0], const_cast<char*>(start(0)), length, floats[0]);
      }
    }
  }
}

/// The loop of a Formula. It is `flatten`ed, so that the formula's constants stay in registers.
template <typename Function, int... I>
[[gnu::flatten]] void run_formula(float* out, const float* const* in, const int64_t* masks,
                                  int64_t count) {
  const std::array<const float*, sizeof...(I)> own_in = {in[I]...};
  const std::array<int64_t, sizeof...(I)> own_masks = {masks[I]...};
  // The formula is written once in this loop, and not also for the tail, to keep the library small.
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    std::array<Floats, sizeof...(I)> x;
    if (left >= kLanes) [[likely]] {
      x = {load(own_in[I] + (i & own_masks[I]))...};
    } else {
      x = {load_first(own_in[I] + (i & own_masks[I]), left)...};
    }
    const Floats result = Function()(x[I]...);
    if (left >= kLanes) [[likely]] {
      store(out + i, result);
    } else {
      store_first(out + i, result, left);
    }
  }
}

/// Makes a Formula from a lambda without captures that takes vectors.
template <typename Function>
constexpr Formula formula(const char* name, Function /*function*/) {
  constexpr int kCount = []<typename... Vectors>(Floats (Function::*)(Vectors...) const) {
    return sizeof...(Vectors);
  }(&Function::operator());
  static_assert(kCount <= kMostArguments);
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Formula{.name = name, .arguments = kCount, .run = run_formula<Function, I...>};
  }(std::make_integer_sequence<int, kCount>());
}

}  // namespace samestep::arithmetic::SAMESTEP_NAMESPACE
