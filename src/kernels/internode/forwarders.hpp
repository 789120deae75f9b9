// Who receives a source's records on each node. All ranks derive this alike from the headers.
//
// In hybrid mode, the ranks outside a node are dealt in turn to those of its ranks that are not masked. With
// equal nodes a rank's carriers therefore have its own local index, and share its rail of the network. In
// direct mode every rank carries for itself.
#pragma once

#include "kernels/internode/link.hpp"

namespace tokenferry::protocol::net {

/// The far end of a lane or of a party.
struct Hop {
  int rank;   // Or -1 if it is masked.
  int index;  // Of the lane or party there.
};

template <class Machine>
class Carriers {
 public:
  TF_DEVICE explicit Carriers(const Link<Machine>& link)
      : hybrid((link.call.header.flags & kHybrid) != 0),
        link_(link),
        fabric_(link.fabric),
        rank_(link.call.rank),
        outsiders_(link.call.ranks - fabric_.size),
        present_(count_present(fabric_.first, fabric_.first + fabric_.size)),
        turn_(count_present(fabric_.first, rank_)) {}

  const bool hybrid;

  [[nodiscard]] TF_DEVICE bool takes_part(int rank) const { return rank == rank_ || link_.ex.present(rank); }

  /// The most parties or lanes, beside the own, that any rank has. Called by a whole warp.
  [[nodiscard]] TF_DEVICE int width() const {
    if (!hybrid) return fabric_.outsiders;
    int most = fabric_.nodes - 1;
    TF_ROLLED
    for (int node = link_.m.lane(); node < fabric_.nodes; node += Machine::kLanes) {
      const int first = link_.first_rank(node);
      const int end = link_.first_rank(node + 1);
      const int present = count_present(first, end);
      if (present != 0) most = greater(most, ceil_div(link_.call.ranks - (end - first), present));
    }
    return link_.m.maximum(most);
  }

  [[nodiscard]] TF_DEVICE int parties() const { return hybrid ? fabric_.nodes : 1 + outsiders_; }
  [[nodiscard]] TF_DEVICE int lanes() const {
    return 1 + (hybrid ? ceil_div(outsiders_ - turn_, present_) : outsiders_);
  }

  [[nodiscard]] TF_DEVICE int party_of(int rank) const {
    if (fabric_.local(rank)) return 0;
    if (!hybrid) return 1 + fabric_.ordinal_of(rank);
    const int node = link_.node_of(rank);
    return node < fabric_.node ? node + 1 : node;
  }

  /// Who receives this rank's records for a party on another node.
  [[nodiscard]] TF_DEVICE Hop carrier_for(int party) const {
    if (!hybrid) return direct_hop(party);
    const int node = party <= fabric_.node ? party - 1 : party;
    const int first = link_.first_rank(node);
    return deal(first, count_present(first, link_.first_rank(node + 1)), link_.ordinal_at(node));
  }

  /// Whose records, from another node, this rank receives in a lane.
  [[nodiscard]] TF_DEVICE Hop source_of(int lane) const {
    if (!hybrid) return direct_hop(lane);
    const int source = fabric_.outsider((lane - 1) * present_ + turn_);
    return {takes_part(source) ? source : -1, source < fabric_.first ? fabric_.node : fabric_.node + 1};
  }

  /// Where this rank finds the records of any source.
  [[nodiscard]] TF_DEVICE Hop holder_of(int source) const {
    if (fabric_.local(source)) return {source, 0};
    const int ordinal = fabric_.ordinal_of(source);
    return hybrid ? deal(fabric_.first, present_, ordinal) : Hop{rank_, 1 + ordinal};
  }

 private:
  [[nodiscard]] TF_DEVICE int count_present(int first, int end) const {
    int count = 0;
    TF_ROLLED
    for (int rank = first; rank < end; ++rank) count += takes_part(rank) ? 1 : 0;
    return count;
  }

  [[nodiscard]] TF_DEVICE Hop direct_hop(int index) const {
    const int peer = fabric_.outsider(index - 1);
    return {takes_part(peer) ? peer : -1, 1 + link_.ordinal_at(link_.node_of(peer))};
  }

  [[nodiscard]] TF_DEVICE Hop deal(int first, int present, int ordinal) const {
    if (present == 0) return {-1, 0};
    int rank = first - 1;
    TF_ROLLED
    for (int left = ordinal % present; left >= 0;) left -= takes_part(++rank) ? 1 : 0;
    return {rank, 1 + ordinal / present};
  }

  const Link<Machine>& link_;
  const Fabric& fabric_;
  int rank_;
  int outsiders_;
  int present_;  // On this node.
  int turn_;     // This rank's place among those.
};

}  // namespace tokenferry::protocol::net
