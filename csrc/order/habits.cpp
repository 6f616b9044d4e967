#include "order/habits.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/lifetime.h"

namespace samestep {
namespace {

/// What the loaders of this process have done.
struct History {
  std::mutex mutex;
  int64_t clock = 0;
  /// The latest passes that reached the end of their epoch.
  std::deque<Habits::Rhythm> finished;
  /// The shuffles that were handed out from position 0.
  std::set<std::string> shuffles;
};

constexpr auto& history = immortal<History>;

}  // namespace

std::optional<std::string> Habits::begin_pass(int64_t epoch, int64_t start, int64_t step_size) {
  const Rhythm last = std::exchange(rhythm_, {});
  const int64_t steps = epoch == start_.epoch ? (start - start_.position) / step_size_ : 0;
  start_ = {.epoch = epoch, .position = start};
  step_size_ = step_size;
  // Two passes went in lockstep if each began before the other's second step, the shorter did not
  // run whole inside one step of the longer, and they came equally far. zip() takes one more from a
  // loader that stands before the one that ends.
  const auto in_lockstep = [&](const Rhythm& other) {
    return std::max(last.first, other.first) < std::min(last.second, other.second) &&
           (other.steps == 2 || last.second < other.last) && std::abs(steps - other.steps) <= 1;
  };
  const std::scoped_lock lock(history().mutex);
  if (steps < 2 || std::ranges::none_of(history().finished, in_lockstep) ||
      std::exchange(warned_of_zip_, true)) {
    return std::nullopt;
  }
  return text(
      "samestep: this loader went in lockstep with a shorter one, as under zip(), and was left at "
      "position {} of epoch {}. The next pass goes on from there and ends with that epoch, so the "
      "joint passes will differ in length. Call set_epoch() on both loaders before each pass, or "
      "keep one iterator of the longer loader and renew it when it ends.",
      start, epoch);
}

void Habits::handed(int64_t count, bool ended) {
  constexpr size_t kRemembered = 64;
  const std::scoped_lock lock(history().mutex);
  handed_any_ = true;
  if (count <= 2) {
    (count == 1 ? rhythm_.first : rhythm_.second) = ++history().clock;
  }
  if (ended) {
    rhythm_.last = ++history().clock;
    rhythm_.steps = count;
    history().finished.push_front(std::exchange(rhythm_, {}));
    history().finished.resize(std::min(history().finished.size(), kRemembered));
  }
}

std::optional<std::string> Habits::begin_shuffle(const State& start) {
  const std::scoped_lock lock(history().mutex);
  const bool known = !history().shuffles.insert(shuffler_ + start.to_json()).second;
  if (std::exchange(handed_any_, true) || !known || start.size == 1) {
    return std::nullopt;
  }
  return text(
      "samestep: this loader has no seed of its own, and shuffles exactly as another one did (seed "
      "{}, epoch {}). Two such loaders stay aligned, and a loader that is made anew in each epoch "
      "repeats one order. Give each loader a seed, or call set_epoch() on a new one.",
      start.seed, start.epoch);
}

std::optional<std::string> Habits::empty_epoch(int64_t size) {
  constexpr int64_t kMostEmptyEpochs = 100'000;
  const std::string problem = text(
      "drop_last leaves no batch: an epoch has {} positions, and one step needs {}. A loop that "
      "waits for batches never ends. Turn drop_last off, or use smaller batches or fewer ranks.",
      size, step_size_);
  ++empty_epochs_;
  require(empty_epochs_ < kMostEmptyEpochs, "samestep: in {} epochs, {}", empty_epochs_, problem);
  return empty_epochs_ == 1 ? std::optional("samestep: " + problem) : std::nullopt;
}

void Habits::forget_shuffles() {
  const std::scoped_lock lock(history().mutex);
  history().shuffles.clear();
}

std::string unrepeatable(std::string_view what) {
  return text(
      "samestep: {} gave two different results under one key, so it uses randomness or state that "
      "samestep does not hold. Batches will differ on a rerun, after a resume or with other "
      "workers. Seed that generator from sample_seed(), or prepare with check off to accept this.",
      what);
}

}  // namespace samestep
