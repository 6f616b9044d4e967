// Makes orders and their epochs from functions, so that each kind of order needs no classes.
#pragma once

#include <samestep/order/order.h>

#include <algorithm>
#include <functional>
#include <utility>

namespace samestep {

/// Cuts the `count` positions from `start` at the multiples of `period`. For each piece it calls
/// `write(number, first, taken, out)`: the piece has `taken` positions of the period `number`, from
/// that period's position `first`, and their indices belong at `out`.
template <typename Write>
void for_each_period(int64_t period, int64_t start, int64_t count, int64_t* out, Write&& write) {
  for (int64_t done = 0; done < count;) {
    const int64_t first = (start + done) % period;
    const int64_t taken = std::min(count - done, period - first);
    write((start + done) / period, first, taken, out + done);
    done += taken;
  }
}

/// Returns the epoch whose indices `write` gives; see for_each_period(). It may keep state.
template <typename Write>
std::unique_ptr<EpochOrder> in_periods(int64_t period, Write write) {
  struct Periods final : EpochOrder {
    Periods(int64_t length, Write function) : period(length), write(std::move(function)) {}
    void fill(int64_t start, int64_t count, int64_t* out) override {
      for_each_period(period, start, count, out, write);
    }

    int64_t period;
    Write write;
  };
  return std::make_unique<Periods>(period, std::move(write));
}

/// Returns the epoch whose dataset index at each position is `index_at(position)`.
template <typename Function>
std::unique_ptr<EpochOrder> pointwise(Function index_at) {
  auto write = [at = std::move(index_at)](int64_t /*zero*/, int64_t first, int64_t count,
                                          int64_t* out) mutable {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<int64_t>(at(first + i));
    }
  };
  return in_periods(kMaxSize, std::move(write));
}

/// Returns the order whose epochs `open(seed, epoch)` gives. They may refer to what it has
/// captured.
template <typename Open>
std::shared_ptr<const Order> make_order(OrderInfo info, Open open) {
  struct Opened final : Order {
    Opened(OrderInfo own, Open given) : Order(std::move(own)), function(std::move(given)) {}
    std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
      return function(seed, epoch);
    }

    Open function;
  };
  return std::make_shared<Opened>(std::move(info), std::move(open));
}

/// Returns the order in which each index equals its position.
inline std::shared_ptr<const Order> in_sequence(OrderInfo info) {
  return make_order(std::move(info), [](uint64_t /*seed*/, int64_t /*epoch*/) {
    return pointwise(std::identity());
  });
}

}  // namespace samestep
