// Checks that ranks agree. On a mismatch every rank throws the same std::invalid_argument.
#pragma once

#include <string_view>

#include "distributed/peers.h"
#include "order/record.h"

namespace samestep {

/// Collective. The error names the first field that differs, its values and their ranks. Fields
/// whose names start with '_' may differ; all ranks' records are returned for their sake.
std::vector<Record> agree(const Peers& peers, std::string_view who, Record fields,
                          std::string_view remedy);

}  // namespace samestep
