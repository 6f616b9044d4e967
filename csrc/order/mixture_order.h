// What a prepared loader needs of a mixture whose weights and sources change during a run.
#pragma once

#include <samestep/order/order.h>

#include "order/history.h"

namespace samestep {

/// The order under these changes. Any order but a mixture is returned as it is. Throws
/// std::invalid_argument if the changes do not fit the order.
std::shared_ptr<const Order> remixed(const std::shared_ptr<const Order>& order,
                                     const History& history);

/// The change that gives these weights to the mixture's sources, at their present sizes. Throws
/// std::invalid_argument if the order is no mixture, or mixture_order() would refuse the weights.
Change mix_change(const Order& order, std::vector<double> weights);

/// For each source that a mixture began with, where it now starts in the dataset, and the size that
/// it had at first. Any other order has none.
std::vector<std::pair<int64_t, int64_t>> first_sources(const Order& order);

/// For a mixture, a random index under the weights at `position` of `epoch`; else nothing. Unlike
/// the index at a random position, it stays the same when the mixture is changed later.
std::optional<int64_t> draw_from_mixture(const Order& order, uint64_t key, int64_t epoch,
                                         int64_t position);

}  // namespace samestep
