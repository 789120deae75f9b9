// All-gathers within a node, by the copy engines. kernels/extras/gather.hpp has the protocol.
//
// Results lie one after another in a block of the arena, each as [ranks][bytes], until the session ends.
#pragma once

#include <span>

#include "runtime/engine.hpp"

namespace tokenferry::gathers {

/// Collective, and the host waits. Returns the block, whose size may not exceed `budget`.
Tensor configure(Engine& engine, std::int64_t session_bytes, std::int64_t session_gathers,
                 std::int64_t budget, Stream stream);

/// No peer takes part in these two: a gather ends only when all have read this rank's tensors.
void open_session(Engine& engine);
void close_session(Engine& engine);

/// Where in the block the results of tensors with these sizes will lie, if they are gathered next.
std::vector<std::int64_t> next_places(Engine& engine, std::span<const std::int64_t> sizes);

/// Collective. Returns the places of the results. A tensor that is already in its place is not copied.
std::vector<std::int64_t> all_gather(Engine& engine, std::span<const Tensor> tensors, Stream stream);

}  // namespace tokenferry::gathers
