// Makes an EpochOrder from a function, for orders that compute each position on its own.
#pragma once

#include <samestep/order/order.h>

#include <utility>

namespace samestep {

/// Returns the epoch whose dataset index at each position is `index_at(position)`.
template <typename Function>
std::unique_ptr<EpochOrder> pointwise(Function index_at) {
  class Pointwise final : public EpochOrder {
   public:
    explicit Pointwise(Function function) : function_(std::move(function)) {}

    void fill(int64_t start, int64_t count, int64_t* out) override {
      for (int64_t i = 0; i < count; ++i) {
        out[i] = static_cast<int64_t>(function_(start + i));
      }
    }

   private:
    Function function_;
  };
  return std::make_unique<Pointwise>(std::move(index_at));
}

}  // namespace samestep
