// Whether a loader can take a state.
#pragma once

#include <samestep/data/state.h>
#include <samestep/order/order.h>

namespace samestep {

/// The fields that identify an order, at epoch 0 and position 0.
State identity_of(const OrderInfo& info, uint64_t seed);

/// Throws unless `state` is in range and belongs to the order that `own` identifies. The seeds
/// must be equal only if the loader's was given explicitly.
void check_state(const State& state, const State& own, bool explicit_seed);

/// The warning for a run that resumes with another setting than its checkpoint records.
std::string changed_setting(std::string_view name, std::string_view saved, std::string_view now);

}  // namespace samestep
