// Orders: for one seed and epoch, the map from position to dataset index.
#pragma once

#include <samestep/export.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace samestep {

/// The largest size, position and epoch.
inline constexpr int64_t kMaxSize = int64_t{1} << 62;

/// One epoch of an order. Reads may come in any sequence, but from one thread at a time.
class SAMESTEP_API EpochOrder {
 public:
  virtual ~EpochOrder() = default;

  /// How many indices `count` positions from `start` hold. Only batch orders override this.
  virtual int64_t width(int64_t /*start*/, int64_t count) { return count; }

  /// Writes the `width(start, count)` indices of those positions, which lie within the order.
  virtual void fill(int64_t start, int64_t count, int64_t* out) = 0;
};

/// What identifies an order in a state.
struct OrderInfo {
  std::string name;
  /// Positions in an epoch.
  int64_t size = 0;
  /// Every index is below this.
  int64_t dataset_size = 0;
  /// A hash of the parameters that `name` and `size` do not tell.
  std::optional<uint64_t> digest = std::nullopt;
  /// Whether a position holds a whole batch in place of one index.
  bool batched = false;
};

/// A pure function of (seed, epoch, position). Immutable, so threads may share it.
class SAMESTEP_API Order {
 public:
  explicit Order(OrderInfo info) : info_(std::move(info)) {}
  virtual ~Order() = default;

  const OrderInfo& info() const { return info_; }

  /// The result must not outlive this order.
  virtual std::unique_ptr<EpochOrder> open(uint64_t seed, int64_t epoch) const = 0;

 private:
  OrderInfo info_;
};

struct RandomOrderOptions {
  bool replacement = false;
  /// Positions in an epoch; the dataset's size by default. Without replacement, one permutation
  /// follows another.
  std::optional<int64_t> num_samples = std::nullopt;
  /// "torch" equals torch.randperm under seed + epoch; "stateless" needs no memory.
  std::string order = "torch";
};

/// 0, 1, 2, ... in every epoch.
SAMESTEP_API std::shared_ptr<const Order> sequential_order(int64_t size);

/// A uniform shuffle, or uniform draws, of `size` indices.
SAMESTEP_API std::shared_ptr<const Order> random_order(int64_t size,
                                                       const RandomOrderOptions& options = {});

/// Draws in proportion to `weights` (fewer than 2^31; finite, none negative, one positive).
SAMESTEP_API std::shared_ptr<const Order> weighted_order(std::span<const double> weights,
                                                         int64_t num_samples, bool replacement);
SAMESTEP_API std::shared_ptr<const Order> weighted_order(std::span<const float> weights,
                                                         int64_t num_samples, bool replacement);

/// Indices into the concatenation of sources. Counted from the start of epoch 0, every prefix
/// holds each source's share to within 1.7 samples; any other stretch, to within 3.4.
SAMESTEP_API std::shared_ptr<const Order> mixture_order(std::span<const int64_t> sizes,
                                                        std::span<const double> weights,
                                                        int64_t num_samples);

/// Batches of similar length, each with longest length x batch size <= `max_tokens`.
SAMESTEP_API std::shared_ptr<const Order> token_budget_order(std::span<const int64_t> lengths,
                                                             int64_t max_tokens);

}  // namespace samestep
