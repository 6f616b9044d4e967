// What a rank does with its launcher's variables: where it meets the others, and which device it
// takes. Group::from_env() and Python's prepare() both make these choices here.
#pragma once

#include "runtime/launch.h"
#include "runtime/settings.h"

namespace samestep {

/// The TCP store through which the ranks of a new group find each other.
struct StoreChoice {
  std::string host;
  uint16_t port = 0;
  /// Whether this process must start the store's server.
  bool serves = false;
  /// Keeps this group's entries apart from those of other groups, and of attempts that failed.
  std::string prefix;
};

/// Chooses the store from the launcher's variables. Every call gives a new prefix, so all ranks
/// must make equally many calls. Throws std::invalid_argument if MASTER_ADDR is needed and missing.
StoreChoice choose_store();

/// Returns `wanted`, or by default a GPU if there is one and else the CPU. A GPU without an index
/// becomes that of the local rank or, without a launcher, the current one. Throws
/// std::invalid_argument, in the name of `who`, unless each local rank can have a GPU of its own.
c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted);

}  // namespace samestep
