// Where a rank's own tokens go, counted with no exchange.
#pragma once

#include <cstdint>
#include <optional>

#include "tokenferry/group.hpp"

namespace tokenferry {

struct CountOptions {
  Stream stream = nullptr;
  /// Default: `Group::empty`.
  Allocator allocate;
  /// Also counts the tokens for each run of this many consecutive ranks.
  std::optional<std::int64_t> ranks_per_node;
};

struct RoutingCounts {
  Tensor per_rank;    // int32 `[ranks]`: the tokens that go to each rank.
  Tensor per_expert;  // int32 `[num_experts]`: the choices of each expert.
  Tensor in_rank;     // bool `[tokens, ranks]`.
  Tensor per_node;    // int32, with `ranks_per_node`: the tokens that go to any rank of each run.
};

/// Counts int32 or int64 `ids`, `[tokens, top_k]`, in one kernel. Not collective. Ids out of range are
/// skipped.
RoutingCounts count_routing(Group& group, const Tensor& ids, std::int64_t num_experts,
                            const CountOptions& options = {});

}  // namespace tokenferry
