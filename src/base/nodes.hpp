// Which ranks share memory.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace tokenferry {

using MachineId = std::array<char, 64>;

/// Equal for processes that can pass each other memory: those under one kernel, in one network namespace.
MachineId machine_id();

/// Runs of consecutive ranks on one machine.
struct Nodes {
  std::vector<int> first_ranks;  // One per node, then the number of ranks.
  std::vector<int> node_of;      // One per rank.

  static Nodes of(std::span<const MachineId> machines, std::int64_t ranks_per_node);

  [[nodiscard]] int count() const { return static_cast<int>(first_ranks.size()) - 1; }
  [[nodiscard]] bool together(int rank, int other) const { return node_of[rank] == node_of[other]; }
  [[nodiscard]] std::vector<int> sizes() const;
};

}  // namespace tokenferry
