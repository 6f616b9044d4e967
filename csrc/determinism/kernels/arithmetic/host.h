// What the arithmetic needs from the program that it is part of. The library gives it torch's
// threads, and the tests that run without torch give it their own.
#pragma once

#include <cstdint>

namespace samestep::arithmetic {

/// How many threads the caller may use now. It is 1 inside of run_on_threads().
int available_threads();

/// Calls `work(context, i)` for each i below `threads`, at the same time, and waits for them.
void run_on_threads(int threads, void (*work)(const void* context, int i), const void* context);

/// The uses of scratch(). Those that are needed at the same time must differ.
enum class Scratch : uint8_t { Left, Right, Totals, Addend, Scores, ScoreGradients, Count };

/// Returns memory for `count` floats, which is the calling thread's until it asks for this use
/// again.
float* scratch(Scratch use, int64_t count);

/// How many floats fill half of the CPU's second cache. It decides only how fast a product is.
int64_t block_floats();

/// How many threads are worth starting for `work`, which is measured in multiply-adds.
int threads_for(int64_t work);

/// Splits `count` items into a stretch for each of the threads, and calls `body(begin, end)`.
template <typename Body>
void for_stretches(int64_t count, int threads, const Body& body) {
  const int used = count < threads ? static_cast<int>(count) : threads;
  if (used <= 1) {
    body(int64_t{0}, count);
    return;
  }
  const auto stretch = [&](int i) { body(count * i / used, count * (i + 1) / used); };
  run_on_threads(
      used, [](const void* context, int i) { (*static_cast<decltype(&stretch)>(context))(i); },
      &stretch);
}

}  // namespace samestep::arithmetic
