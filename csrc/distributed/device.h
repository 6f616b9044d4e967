// Which device a rank takes. Group::from_env() and Python's prepare() both make that choice here.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string_view>

namespace samestep {

/// Returns `wanted`, or by default a GPU if there is one and else the CPU. A GPU without an index
/// becomes that of the local rank or, without a launcher, the current one. Throws
/// std::invalid_argument, in the name of `who`, if there are too few GPUs for the local ranks.
c10::Device choose_device(std::string_view who, std::optional<c10::Device> wanted);

}  // namespace samestep
