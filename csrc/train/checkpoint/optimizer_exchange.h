// Translates the state of SGD, Adam and AdamW between the two forms in which checkpoints hold it:
// LibTorch's fields, and the node of Python's state_dict(). Each language writes its own form, and
// the other translates as it loads. No tensor's contents are read here, except for single numbers.
#pragma once

#include "train/checkpoint/entries.h"

namespace samestep {

/// The key of the entry of an optimizer that C++ has saved.
inline constexpr const char* kLibTorchOptimizer = "libtorch_optimizer";

/// If Python has saved the optimizer whose entry is `entry`, adds the entries that C++ would have
/// saved. Throws std::invalid_argument if it is of another kind, or has an option that LibTorch
/// lacks.
void add_libtorch_fields(Entries& entries, const std::string& entry);

/// Returns the node that Python would have saved for an optimizer that C++ has saved. It lacks the
/// options that LibTorch does not have. Throws std::invalid_argument if it is of another kind.
std::string python_optimizer_node(Entries& entries, const std::string& entry);

}  // namespace samestep
