#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "base/nodes.hpp"
#include "runtime/bootstrap/peers.hpp"
#include "runtime/memory/arena.hpp"
#include "runtime/recovery/members.hpp"
#include "runtime/settings.hpp"

namespace tokenferry {

namespace net {
class Network;
}

struct Gathers;
struct Pipeline;
struct EngramStore;

/// The blocks of the arena that one kind of setup call has made known to the peers.
struct SharedBlocks {
  std::vector<std::weak_ptr<void>> known;
  /// Those that a peer may still use, since it did not end a later setup as this rank did.
  std::vector<std::shared_ptr<void>> set_aside;
};

/// What a rank holds once it has joined its group. Members are released from the last to the first.
struct Membership {
  Settings settings;
  Nodes nodes;
  std::shared_ptr<Members> members;
  std::string contact;     // Empty unless the group is elastic.
  bool on_fabric = false;  // Some node spans machines.
  protocol::Region region{};
  std::int64_t fixed_bytes = 0;
  int ranks_on_device = 1;
  int max_sms = 1;
  std::unique_ptr<Backend> backend;
  std::shared_ptr<protocol::HostLink> link;
  std::shared_ptr<Mapping> mapping;  // Its copies keep the fixed region mapped.
  std::shared_ptr<Peers> peers;
  std::shared_ptr<Arena> arena;
  std::map<std::string, SharedBlocks> shared_blocks;  // By the call's name.
  // Each is null until it has been set up.
  std::shared_ptr<Gathers> gathers;
  std::shared_ptr<Pipeline> pipeline;
  std::shared_ptr<EngramStore> engram;
  std::shared_ptr<net::Network> network;  // Null on one node.
};

/// Collective. If any rank fails, all throw.
Membership join_group(const GroupOptions& options);

inline constexpr int kIncarnationBits = 48;

/// Throws unless the process that gave `contact` can be `rank` in the group of `own_rank`.
void check_contact(const Membership& member, int own_rank, int rank, const std::string& contact);
/// A random number, never 0, that tells that process from the others which have had its slot.
std::int64_t incarnation_of(const std::string& contact);
/// Starts to connect to it, in place of any of those.
void connect_to(const Membership& member, int own_rank, int rank, const std::string& contact);

}  // namespace tokenferry
