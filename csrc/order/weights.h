// Checks a caller's weights and turns them into shares. It uses only exactly rounded arithmetic, so
// that every machine gets the same shares, and with them the same order.
#pragma once

#include <bit>
#include <cmath>
#include <span>

#include "base/error.h"
#include "order/key.h"

namespace samestep {

/// A summary of a list of weights. It does not keep the list.
class Weights {
 public:
  /// Throws std::invalid_argument, in the name of `who`, unless all weights are finite, none is
  /// negative and at least one is positive.
  template <typename Real>
  Weights(std::string_view who, std::span<const Real> weights) {
    require(!weights.empty(), "{}: weights must not be empty. Pass one for each item.", who);
    for (size_t i = 0; i < weights.size(); ++i) {
      const double weight = weights[i];
      require(std::isfinite(weight) && weight >= 0,
              "{}: weights must be finite and not negative; got {} at index {}. "
              "Use 0 to leave an item out.",
              who, weight, i);
      if (weight > largest_) {
        largest_ = weight;
        heaviest_ = i;
      }
      if (weight > 0) {
        ++positive_;
        digest_ += word(std::bit_cast<uint64_t>(weight), i);
      }
    }
    require(positive_ > 0,
            "{}: one weight must be positive; got 0 at index 0 and at all others ({} in all). Give "
            "the items to draw a weight above 0.",
            who, weights.size());
    digest_ = absorb(digest_, weights.size());
    // Sum the weights as fractions of the largest, so that the total cannot overflow.
    double lost = 0;  // What rounding has lost so far, as in Kahan's summation.
    for (const double weight : weights) {
      const double term = (weight / largest_) - lost;
      const double sum = total_ + term;
      lost = (sum - total_) - term;
      total_ = sum;
    }
  }

  /// The weight's part of the whole, from 0 to 1.
  double share(double weight) const { return weight / largest_ / total_; }
  /// The index of the first of the largest weights.
  size_t heaviest() const { return heaviest_; }
  /// How many weights are above 0.
  int64_t positive() const { return positive_; }
  /// A digest of the weights, by which a state notices that they have changed.
  uint64_t digest() const { return digest_; }

 private:
  double largest_ = 0;
  double total_ = 0;
  size_t heaviest_ = 0;
  int64_t positive_ = 0;
  uint64_t digest_ = 0;
};

}  // namespace samestep
