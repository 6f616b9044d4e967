// Tells from a file's contents what it is. Names say little: a .bin may have a header, and a .npy
// may have none.
#pragma once

#include <cstdint>
#include <string_view>

namespace samestep {

enum class TokenFormat : uint8_t { Raw, Npy, LlmC, MegatronIndex };

/// Returns the format that a file's first bytes show. Throws std::invalid_argument, with a reason
/// and its remedy, if they show that it holds something other than tokens.
TokenFormat format_of(std::string_view file);

}  // namespace samestep
