#pragma once

#include <cstdint>

namespace tokenferry::protocol {

/// Raise it with any change to what ranks send each other or read in each other's memory.
inline constexpr std::int64_t kProtocolVersion = 9;

}  // namespace tokenferry::protocol
