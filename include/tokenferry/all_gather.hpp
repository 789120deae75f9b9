// All-gathers within a node, by the copy engines.
//
// The results of a session lie one after another in a block of the arena, and the next session overwrites
// them.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "tokenferry/group.hpp"

namespace tokenferry::all_gather {

struct Options {
  /// Room for a session's results, each rounded up to 32 bytes. This and the next are the same on all ranks.
  std::int64_t session_bytes = 0;
  /// The most calls of `gather` in a session.
  std::int64_t session_gathers = 1;
  /// Refuses a larger `session_bytes`.
  std::int64_t budget = std::numeric_limits<std::int64_t>::max();
};

/// Collective, and the host waits. Returns the block.
Tensor configure(Group& group, const Options& options, Stream stream = nullptr);

/// No peer takes part in these two: a gather ends only when all have read this rank's tensors.
void open_session(Group& group);
void close_session(Group& group);

/// The results, uint8 `[ranks, bytes]`, that tensors of these sizes will have if they are gathered next.
/// A tensor that is written to this rank's row of its result is not copied.
std::vector<Tensor> next_results(Group& group, std::span<const std::int64_t> bytes);

/// Collective. Returns uint8 `[ranks, bytes]` for each of these dense tensors.
std::vector<Tensor> gather(Group& group, std::span<const Tensor> tensors, Stream stream = nullptr);

}  // namespace tokenferry::all_gather
