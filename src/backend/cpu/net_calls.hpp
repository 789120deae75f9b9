#pragma once

#include "backend/cpu/machine.hpp"
#include "wire/net_context.hpp"

namespace tokenferry::cpu {

/// Runs a call of a group that has several nodes.
void run_across_nodes(Machine& machine, const protocol::Call& call, const protocol::net::Fabric& fabric);

}  // namespace tokenferry::cpu
