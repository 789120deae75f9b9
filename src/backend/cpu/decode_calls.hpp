#pragma once

#include "backend/cpu/machine.hpp"

namespace tokenferry::cpu {

/// Returns false if the call gave way to the general path.
[[nodiscard]] bool run_decode(Machine& machine, const protocol::Call& call);

}  // namespace tokenferry::cpu
