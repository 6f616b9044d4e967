// What ties a state to one order, and the check that a state belongs to it.
#pragma once

#include <samestep/order/order.h>
#include <samestep/order/state.h>

namespace samestep {

/// The fields of a state that tell one order from another.
struct Identity {
  std::string order;
  /// Positions in the epoch; -1 for a stream, whose size is known only at its end.
  int64_t size = 0;
  /// Stands for the order's other parameters; empty if it has none.
  std::string digest = {};
  /// The fingerprint of the data, or empty. It has a word for each source, which only gets longer
  /// when files are appended to that source.
  std::string data = {};
};

/// The identity of a built-in order, with its digest in the form that a state stores.
Identity identity_of(const OrderInfo& info);

/// Throws std::invalid_argument unless `state` is in range and belongs to the order `own`. Its
/// seed must be `seed`.
void check_state(const State& state, const Identity& own, uint64_t seed);

/// The warning for a run that resumes with another setting than its checkpoint records.
std::string changed_setting(std::string_view name, std::string_view saved, std::string_view now);

}  // namespace samestep
