#include "base/nodes.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/environment.hpp"
#include "base/system_file.hpp"

namespace tokenferry {
namespace {

constexpr int kNameBytes = 48;

}  // namespace

MachineId machine_id() {
  MachineId id{};
  if (environment("TOKENFERRY_SIMULATE_MACHINE").copy(id.data(), id.size()) != 0) return id;
  if (!open_system_file("/proc/sys/kernel/random/boot_id").getline(id.data(), kNameBytes))
    ::gethostname(id.data(), kNameBytes - 1);
  // Memory is handed over through sockets, which do not reach into another network namespace.
  struct stat space{};
  if (::stat("/proc/thread-self/ns/net", &space) == 0)
    std::memcpy(&id[kNameBytes], &space.st_ino, sizeof(space.st_ino));
  return id;
}

bool same_host(const MachineId& one, const MachineId& other) {
  return std::equal(one.begin(), one.begin() + kNameBytes, other.begin());
}

Nodes Nodes::of(int ranks, std::int64_t ranks_per_node, const std::function<bool(int, int)>& may_share) {
  Nodes nodes;
  for (int rank = 0; rank < ranks; ++rank) {
    bool joins = rank != 0 && rank - nodes.first_ranks.back() < ranks_per_node;
    for (int other = rank - 1; joins && other >= nodes.first_ranks.back(); --other)
      joins = may_share(other, rank);
    if (!joins) nodes.first_ranks.push_back(rank);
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
