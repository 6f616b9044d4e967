// The orders that draw samples in proportion to their weights.
//
// With replacement, this is Walker's alias method (1977), built in integers so that rounding loses
// no mass. Without, each sample gets an exponential random time whose rate is its weight, and the
// earliest win (Efraimidis and Spirakis, 2006). The times are compared as logarithms.

#include <array>
#include <limits>
#include <numbers>

#include "base/memory.h"
#include "order/from_functions.h"
#include "order/weights.h"

namespace samestep {
namespace {

constexpr std::string_view kWho = "WeightedSampler";
/// The mass of one column of the alias table.
constexpr uint64_t kColumn = uint64_t{1} << 32;

/// Draws with replacement. The table has a column of equal mass for each sample, which that sample
/// shares with at most one other, its alias. A draw picks a column, and then one of the two.
class AliasOrder final : public Order {
 public:
  template <typename Real>
  AliasOrder(OrderInfo info, std::span<const Real> weights, const Weights& summary)
      : Order(std::move(info)),
        pages_(weights.size() * sizeof(uint64_t), /*huge=*/true),
        table_(pages_.as<uint64_t>(), weights.size()) {
    const uint64_t whole = weights.size() * kColumn;
    // Give each sample its share of the whole mass as an integer. The fraction that is cut off goes
    // to the next sample of positive weight, so one of weight 0 never gets any.
    uint64_t dealt = 0;
    double carry = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] > 0) {
        const double mass = (summary.share(weights[i]) * static_cast<double>(whole)) + carry;
        table_[i] = static_cast<uint64_t>(mass);
        carry = mass - static_cast<double>(table_[i]);
        dealt += table_[i];
      }
    }
    // pair_up() needs the exact total. The heaviest sample takes what is missing or too much, since
    // that changes its chance the least.
    table_[summary.heaviest()] += whole - dealt;
    pair_up();
  }

  std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
    return in_periods(kStretch, [=, this](int64_t number, int64_t first, int64_t count,
                                          int64_t* out) {
      // A large table misses the cache at every draw, so all columns are asked for before any is
      // used.
      std::array<uint64_t, kStretch> keys{};
      for (int64_t i = 0; i < count; ++i) {
        keys[i] = make_key(Purpose::Draw, seed, epoch, (number * kStretch) + first + i);
        out[i] = static_cast<int64_t>(uniform_below(keys[i], table_.size()));
        __builtin_prefetch(&table_[out[i]]);
      }
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t entry = table_[out[i]];
        out[i] = (keys[i] >> 32) < (entry >> 32) ? out[i] : static_cast<int64_t>(entry % kColumn);
      }
    });
  }

 private:
  static constexpr int64_t kStretch = 64;

  /// Fills the column of each light sample, one with less than a column's mass, from a heavy donor.
  /// Each mass in the table becomes an entry: the sample's own mass in the high half, and its alias
  /// in the low half.
  void pair_up() {
    const size_t size = table_.size();
    std::vector<bool> heavy(size);
    for (size_t i = 0; i < size; ++i) {
      heavy[i] = table_[i] >= kColumn;
    }
    const auto next_heavy = [&](size_t from) {
      while (from < size && !heavy[from]) {
        ++from;
      }
      return from;
    };
    size_t donor = next_heavy(0);
    for (size_t i = 0; i < size; ++i) {
      // A donor that is left with less than a column's mass is in need itself, and is filled at
      // once from the next donor.
      for (size_t needy = heavy[i] ? size : i; needy < size;) {
        table_[donor] -= kColumn - table_[needy];
        table_[needy] = (table_[needy] << 32) | donor;
        needy = table_[donor] < kColumn ? std::exchange(donor, next_heavy(donor + 1)) : size;
      }
    }
    // The remaining donors have exactly one column's mass, so each is its own alias.
    for (; donor < size; donor = next_heavy(donor + 1)) {
      table_[donor] = donor;
    }
  }

  ZeroPages pages_;
  std::span<uint64_t> table_;
};

/// The natural logarithm of a positive number. It uses only exactly rounded arithmetic, because the
/// last bit of std::log depends on the maths library and could change the order.
double exact_log(double x) {
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  // ln(m) = 2 (z + z^3/3 + z^5/5 + ...), which converges fast since m is close to 1.
  const double z = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int k = 19; k >= 1; k -= 2) {
    series = (series * (z * z)) + (1.0 / k);
  }
  return (2 * z * series) + (exponent * std::numbers::ln2);
}

/// Draws without replacement: an epoch lists the samples with the earliest random times.
class RaceOrder final : public Order {
 public:
  template <typename Real>
  RaceOrder(OrderInfo info, std::span<const Real> weights) : Order(std::move(info)) {
    logs_.reserve(weights.size());
    for (const double weight : weights) {
      logs_.push_back(weight > 0 ? exact_log(weight) : kNever);
    }
  }

  std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const override {
    const auto wanted = static_cast<size_t>(info().size);
    const uint64_t key = make_key(Purpose::Draw, seed, epoch, 0);
    // Whenever the candidates are twice as many as are wanted, the later half is dropped. So memory
    // grows with the number of draws, and not with the size of the dataset.
    std::vector<std::pair<double, int64_t>> best;
    best.reserve(std::min(2 * wanted, logs_.size()));
    double cutoff = std::numeric_limits<double>::infinity();
    const auto keep_wanted = [&] {
      std::ranges::nth_element(best, best.begin() + info().size - 1);
      best.resize(wanted);
      cutoff = best.back().first;
    };
    for (size_t i = 0; i < logs_.size(); ++i) {
      if (logs_[i] == kNever) {
        continue;
      }
      // The half keeps the number strictly between 0 and 1, so both logarithms are finite.
      const double uniform = (static_cast<double>(word(key, i) >> 12) + 0.5) * 0x1p-52;
      const double time = exact_log(-exact_log(uniform)) - logs_[i];
      if (time < cutoff) {
        best.emplace_back(time, i);
      }
      if (best.size() == 2 * wanted) {
        keep_wanted();
      }
    }
    keep_wanted();
    std::ranges::sort(best);
    return pointwise([best = std::move(best)](int64_t position) {
      return best[static_cast<size_t>(position)].second;
    });
  }

 private:
  /// The logarithm of weight 0. Such a sample is never drawn.
  static constexpr double kNever = -std::numeric_limits<double>::infinity();
  std::vector<double> logs_;
};

/// weighted_order() for either type of weight.
template <typename Real>
std::shared_ptr<const Order> make(std::span<const Real> weights, int64_t num_samples,
                                  bool replacement) {
  const int64_t size = in_range(kWho, "the number of weights", std::ssize(weights), 0,
                                std::numeric_limits<int32_t>::max());
  in_range(kWho, "num_samples", num_samples, 1, kMaxSize);
  require_memory(kWho, size, replacement ? 8 : 24, "Weigh whole sources with MixtureSampler.");
  const Weights summary(kWho, weights);
  OrderInfo info{.name = replacement ? "weighted-replacement" : "weighted",
                 .size = num_samples,
                 .dataset_size = size,
                 .digest = summary.digest()};
  if (replacement) {
    return std::make_shared<AliasOrder>(std::move(info), weights, summary);
  }
  require(num_samples <= summary.positive(),
          "{}: without replacement, num_samples cannot exceed the number of positive weights; got "
          "{} and {}. Draw fewer, or with replacement.",
          kWho, num_samples, summary.positive());
  return std::make_shared<RaceOrder>(std::move(info), weights);
}

}  // namespace

std::shared_ptr<const Order> weighted_order(std::span<const double> weights, int64_t num_samples,
                                            bool replacement) {
  return make(weights, num_samples, replacement);
}

std::shared_ptr<const Order> weighted_order(std::span<const float> weights, int64_t num_samples,
                                            bool replacement) {
  return make(weights, num_samples, replacement);
}

}  // namespace samestep
