// Prints a digest of what each routine of the portable arithmetic gives for fixed inputs. It needs
// no torch and no test library, so that it can be built for another CPU. Its arguments are the name
// of an instruction set and a thread count.
#include <bit>
#include <cmath>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "determinism/kernels/arithmetic/arithmetic.h"
#include "determinism/kernels/arithmetic/host.h"

namespace {

using namespace samestep::arithmetic;  // NOLINT(*-using-namespace)
using Floats = std::vector<float>;

thread_local int own_threads = 1;

/// Each call gives other bits, from SplitMix64.
uint32_t next_bits() {
  static uint64_t state = 0;
  uint64_t z = state += 0x9E37'79B9'7F4A'7C15U;
  z = (z ^ (z >> 30)) * 0xBF58'476D'1CE4'E5B9U;
  z = (z ^ (z >> 27)) * 0x94D0'49BB'1331'11EBU;
  return static_cast<uint32_t>(z >> 32);
}

/// Numbers from -4 to 4.
Floats ordinary(int64_t count) {
  Floats numbers(count);
  for (float& number : numbers) {
    number = static_cast<float>(static_cast<int32_t>(next_bits())) * 0x1p-29F;
  }
  return numbers;
}

/// Those, mixed with any bits at all and with the numbers at which formulas have special cases.
Floats awkward(int64_t count) {
  const Floats special = {0.0F, -0.0F, 1, -1, 0.5F, 3, -3, INFINITY, -INFINITY, NAN, 0x1p-140F};
  Floats numbers = ordinary(count);
  for (float& number : numbers) {
    const uint32_t kind = next_bits() % 4;
    number = kind == 0 ? std::bit_cast<float>(next_bits()) : number;
    number = kind == 1 ? special[next_bits() % special.size()] : number;
  }
  return numbers;
}

/// Which NaN a result is depends on the CPU, so all count as one.
void print(const std::string& name, const Floats& results) {
  uint64_t hash = 0xCBF2'9CE4'8422'2325U;
  for (const float result : results) {
    hash = (hash ^ (std::isnan(result) ? 1U : std::bit_cast<uint32_t>(result))) * 0x100'0000'01B3U;
    hash ^= hash >> 29;
  }
  std::cout << name << ' ' << std::hex << hash << '\n';
}

Matrices matrices(Floats& data, int64_t batch, int64_t rows, int64_t columns, bool turned = false) {
  return {.data = data.data(),
          .batch = axis(batch, rows * columns),
          .rows = axis(rows, turned ? 1 : columns),
          .columns = axis(columns, turned ? rows : 1)};
}

void formulas(const Arithmetic& math) {
  constexpr int64_t kCount = 4099;
  const Floats inputs = awkward(kMostArguments * kCount);
  Floats out(kCount);
  std::vector<Operand> operands = {{.data = out.data(), .step = 4}};
  for (int64_t i = 0; i < kMostArguments; ++i) {
    operands.push_back({.data = &inputs[i * kCount], .step = 4});
  }
  std::map<std::string, const Formula*> by_name;
  for (int64_t i = 0; math.formula(i) != nullptr; ++i) {
    by_name[math.formula(i)->name] = math.formula(i);
  }
  for (const auto& [name, formula] : by_name) {
    math.apply(*formula, operands.data(), kCount, 1);
    print(name, out);
  }
  for (const Element element : {Element::BFloat16, Element::Half}) {
    std::vector<uint16_t> narrow(kCount);
    const Operand between{.data = narrow.data(), .element = element, .step = 2};
    math.apply(*by_name["copy"], std::vector{between, operands[1]}.data(), kCount, 1);
    math.apply(*by_name["copy"], std::vector{operands[0], between}.data(), kCount, 1);
    print(element == Element::Half ? "float16" : "bfloat16", out);
  }
}

void sums(const Arithmetic& math) {
  const Floats x = ordinary(1100 * 203);
  const Floats y = ordinary(1100 * 203);
  for (const Term term :
       {Term::Value, Term::Square, Term::Product, Term::Normalized, Term::Scaled}) {
    for (const int64_t run : {1, 29}) {
      if (run == 1 || term < Term::Normalized) {
        Floats out(run == 1 ? 2 * 203 : 32 * 7);
        math.sum_blocks({.term = term,
                         .pieces = 1100,
                         .columns = 203 / run,
                         .run = run,
                         .x = x.data(),
                         .y = y.data(),
                         .centers = y.data(),
                         .scales = x.data()},
                        out.data());
        print("sums_" + std::to_string(static_cast<int>(term)) + "_" + std::to_string(run), out);
      }
    }
  }
}

void wide_sums(const Arithmetic& math) {
  const Floats x = ordinary(1100 * 203);
  const Floats y = ordinary(1100 * 203);
  for (const Term term : {Term::Value, Term::Square, Term::Product}) {
    for (const int64_t run : {1, 29}) {
      std::vector<double> out(run == 1 ? 2 * 203 : 32 * 7);
      math.wide_sum_blocks({.term = term,
                            .pieces = 1100,
                            .columns = 203 / run,
                            .run = run,
                            .x = x.data(),
                            .y = y.data(),
                            .centers = y.data()},
                           out.data());
      // Three floats hold all bits of a double.
      Floats parts;
      for (double rest : out) {
        for (int i = 0; i < 3; ++i) {
          rest -= parts.emplace_back(static_cast<float>(rest));
        }
      }
      print("wide_sums_" + std::to_string(static_cast<int>(term)) + "_" + std::to_string(run),
            parts);
    }
  }
}

void products(const Arithmetic& math) {
  constexpr int64_t kRows = 53;
  constexpr int64_t kDepth = 1301;
  constexpr int64_t kColumns = 83;
  Floats left = ordinary(kRows * kDepth);
  Floats right = ordinary(kDepth * kColumns);
  Floats addend = ordinary(kRows * kColumns);
  Floats out(kRows * kColumns);
  for (int turns = 0; turns < 4; ++turns) {
    math.multiply({.left = matrices(left, 1, kRows, kDepth, turns % 2 == 1),
                   .right = matrices(right, 1, kDepth, kColumns, turns / 2 == 1),
                   .out = matrices(out, 1, kRows, kColumns),
                   .addend = matrices(addend, 1, kRows, kColumns),
                   .alpha = 0.3F,
                   .beta = 0.7F});
    print("product_" + std::to_string(turns), out);
  }
  const auto interleaved = [](Floats& data, int64_t rows, int64_t columns) {
    return Matrices{.data = data.data(),
                    .batch = axis(19, 1),
                    .rows = axis(rows, 19 * columns),
                    .columns = axis(columns, 19)};
  };
  math.multiply_narrow({.left = interleaved(left, 11, 300),
                        .right = interleaved(right, 300, 2),
                        .out = interleaved(out, 11, 2)});
  print("narrow_product", out);
}

void rows(const Arithmetic& math) {
  constexpr Rows kRows{.count = 37, .length = 1061};
  const Floats x = ordinary(kRows.count * kRows.length);
  const Floats grad = ordinary(kRows.count * kRows.length);
  Floats y(x.size());
  Floats dx(x.size());
  for (const bool logarithm : {false, true}) {
    const std::string name = logarithm ? "log_softmax" : "softmax";
    math.softmax(kRows, logarithm, x.data(), y.data());
    math.softmax_backward(kRows, logarithm, grad.data(), y.data(), dx.data());
    print(name + "_of_rows", y);
    print(name + "_of_rows_backward", dx);
  }
  Floats statistics(2 * kRows.count);
  const LayerNorm norm{.rows = kRows,
                       .x = x.data(),
                       .weight = grad.data(),
                       .bias = x.data(),
                       .mean = statistics.data(),
                       .inverse_deviation = &statistics[kRows.count]};
  math.layer_norm(norm, 1e-5F, y.data());
  math.layer_norm_backward(norm, grad.data(), dx.data());
  print("layer_norm", y);
  print("layer_norm_backward", dx);
}

void attention(const Arithmetic& math) {
  constexpr int64_t kTokens = 141;
  constexpr int64_t kFeatures = 20;
  std::vector<Floats> all;
  all.reserve(8);
  const auto heads = [&](int64_t count, bool zeros) {
    const int64_t size = count * kTokens * kFeatures;
    return matrices(all.emplace_back(zeros ? Floats(size) : ordinary(size)), count, kTokens,
                    kFeatures);
  };
  Floats log_sums(4 * kTokens);
  const Attention given{.query = heads(4, false),
                        .key = heads(2, false),
                        .value = heads(2, false),
                        .mask = {},
                        .out = heads(4, true),
                        .log_sums = matrices(log_sums, 4, kTokens, 1),
                        .scale = 0.2F,
                        .causal = true};
  math.attend(given);
  math.attend_backward(given, {.out = heads(4, false),
                               .query = heads(4, true),
                               .key = heads(2, true),
                               .value = heads(2, true)});
  print("attention", all[3]);
  print("attention_of_queries", all[5]);
  print("attention_of_keys", all[6]);
  print("attention_of_values", all[7]);
}

}  // namespace

int samestep::arithmetic::available_threads() {
  return own_threads;
}

void samestep::arithmetic::run_on_threads(int threads, void (*work)(const void*, int),
                                          const void* context) {
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    running.emplace_back(work, context, i);
  }
}

int main(int count, char** arguments) try {
  const std::vector<std::string> given(arguments, arguments + count);
#ifdef __x86_64__
  const std::map<std::string, const Arithmetic*> sets = {
      {"plain", &plain}, {"fma3", &fma3}, {"avx2", &avx2}, {"avx512", &avx512}};
#elif defined(__aarch64__)
  const std::map<std::string, const Arithmetic*> sets = {{"plain", &plain}, {"neon", &neon}};
#else
  const std::map<std::string, const Arithmetic*> sets = {{"plain", &plain}};
#endif
  const Arithmetic& math = *sets.at(given.at(1));
  own_threads = std::stoi(given.at(2));
  for (const auto part : {formulas, sums, wide_sums, products, rows, attention}) {
    part(math);
  }
  Floats draws(64);
  math.uniforms(0x0123'4567'89AB'CDEFU, int64_t{1} << 40, 64, draws.data());
  print("uniforms", draws);
} catch (const std::exception& error) {
  std::cerr << "Usage: known_answers SET THREADS (" << error.what() << ")\n";
  return 2;
}
