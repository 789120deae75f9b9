#include "base/nodes.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

namespace tokenferry {

MachineId machine_id() {
  constexpr int kNameBytes = 48;
  MachineId id{};
  if (!std::ifstream("/proc/sys/kernel/random/boot_id").getline(id.data(), kNameBytes))
    ::gethostname(id.data(), kNameBytes - 1);
  // Memory is handed over through sockets, which do not reach into another network namespace.
  struct stat space{};
  if (::stat("/proc/thread-self/ns/net", &space) == 0)
    std::memcpy(&id[kNameBytes], &space.st_ino, sizeof(space.st_ino));
  return id;
}

Nodes Nodes::of(std::span<const MachineId> machines, std::int64_t ranks_per_node) {
  Nodes nodes;
  const int ranks = static_cast<int>(machines.size());
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank == 0 || machines[rank] != machines[rank - 1] ||
        rank - nodes.first_ranks.back() == ranks_per_node)
      nodes.first_ranks.push_back(rank);
    nodes.node_of.push_back(static_cast<int>(nodes.first_ranks.size()) - 1);
  }
  nodes.first_ranks.push_back(ranks);
  return nodes;
}

std::vector<int> Nodes::sizes() const {
  std::vector<int> sizes;
  sizes.reserve(count());
  for (int node = 0; node < count(); ++node) sizes.push_back(first_ranks[node + 1] - first_ranks[node]);
  return sizes;
}

}  // namespace tokenferry
