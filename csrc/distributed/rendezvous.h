// How the ranks that a launcher has started find each other, for C++ and Python alike.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/launch.h"

namespace samestep {

/// A TCP store at which all ranks have arrived.
struct Rendezvous {
  Address address;
  /// The store's server runs for as long as a store of rank 0 is connected to it.
  c10::intrusive_ptr<c10d::Store> store;
  /// Keeps this group's entries apart from those of other groups, and of attempts that failed.
  std::string prefix;
};

/// Collective. `gpu` is this rank's gpu_identity(), or empty on the CPU. All ranks must have made
/// equally many calls since they started.
///
/// Throws std::invalid_argument, in the name of `who`, if a launcher's variable is wrong or two
/// ranks have one GPU, and std::runtime_error if the port is in use or a rank does not come.
Rendezvous meet(std::string_view who, const std::string& gpu, std::chrono::milliseconds timeout);

/// The error for ranks that have met at the store, but whose backends could not connect.
std::string not_connected(std::string_view who, std::string_view cause);

}  // namespace samestep
