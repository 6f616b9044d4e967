// A loader's state. It names no rank, world size or batch size, so it restores any of them.
#pragma once

#include <samestep/export.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace samestep {

struct SAMESTEP_API State {
  int64_t epoch = 0;
  /// Equal to `size` once the epoch's last batch has been handed out.
  int64_t position = 0;
  /// Positions in the epoch; -1 for a stream whose end has not been seen.
  int64_t size = 0;
  uint64_t seed = 0;
  std::string order;
  /// Identifies the order's other parameters; empty if it has none.
  std::string digest;

  /// The JSON of the dict that Python's `state_dict()` returns.
  std::string to_json() const;
  /// Throws std::invalid_argument if the text is damaged, incomplete or of a later version.
  static State from_json(std::string_view json);

  bool operator==(const State&) const = default;
};

}  // namespace samestep
