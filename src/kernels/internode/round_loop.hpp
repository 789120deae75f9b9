// Takes a call across nodes through fixed memory, a round of tokens at a time:
//   open   The token's rank packs a record for each party that needs it, and sends each lane as one message.
//   admit  The carrier sees its lanes arrive, and shows them to its node.
//   serve  The ranks of that node read the records. Dispatch delivers rows; combine answers into cells.
//   relay  The carrier replies, in combine with the cells or their sum. That also frees the slot.
//   close  The token's rank sums the replies.
// A warp works on three rounds in each step, so the network and the node are busy at the same time.
#pragma once

#include "kernels/internode/forwarders.hpp"

namespace tokenferry::protocol::net {

/// Where the records of one source lie on this node, and the cells for their answers.
struct Guest {
  std::byte* requests;
  std::byte* cells;
  uint32_t cell_room;
};

template <class Machine>
class Pipeline {
 public:
  /// Needs the handshake.
  TF_DEVICE explicit Pipeline(const Link<Machine>& link)
      : carriers(link),
        lanes(Lanes::of(link.call, link.fabric, carriers.hybrid, carriers.width())),
        link_(link),
        ex_(link.ex),
        m_(link.m),
        call_(link.call),
        fabric_(link.fabric) {}

  const Carriers<Machine> carriers;
  const Lanes lanes;

  /// `stages` has `open(round, item)`, `serve(round, source, guest, record)`, `relay(round, source, guest,
  /// record, reply)` and `close(round, item, piece)`. The last two are for combine.
  template <class Stages>
  [[nodiscard]] TF_DEVICE bool run(Stages& stages) const {
    const Consensus all = consensus_of(ex_);
    if (!modes_agree(all)) return false;
    const int rounds = ceil_div(all.max_tokens, lanes.tokens) * lanes.slices;
    const auto due = [rounds](int index) { return index >= 0 && index < rounds; };
    TF_ROLLED
    for (int step = 0; step < rounds + kWindowSlots; ++step) {
      if (due(step - 2) && !relay(round(step - 2), stages)) return false;
      if (due(step - 3) && !close(round(step - 3), stages)) return false;
      if (due(step)) open(round(step), stages);
      if (due(step - 1) && !(admit(round(step - 1)) && serve(round(step - 1), stages))) return false;
    }
    return true;
  }

  [[nodiscard]] TF_DEVICE Tally* filled(const Round& round, int party) const {
    return link_.filled(slot(round)) + party;
  }

  /// Where this rank packs a record for a party.
  [[nodiscard]] TF_DEVICE std::byte* request(const Round& round, int party, uint32_t item) const {
    std::byte* lane = party == 0 ? call_.base + round.slot : box(round, lanes.requests_out(party));
    return lane + int64_t{item} * lanes.request_bytes;
  }

  /// A party's answer to this rank: a sum per record in hybrid mode, else the cells themselves.
  [[nodiscard]] TF_DEVICE std::byte* reply(const Round& round, int party, int index) const {
    std::byte* lane =
        party != 0 ? box(round, lanes.replies_in(party))
                   : call_.base + round.slot + (carriers.hybrid ? lanes.own_replies() : lanes.cells(0));
    return lane + int64_t{index} * lanes.cell_bytes;
  }

  /// For each column of a token, the index of its reply.
  [[nodiscard]] TF_DEVICE int32_t* ledger(const Round& round, int item) const {
    return at<int32_t>(call_.base,
                       round.slot + lanes.ledger(round.index) + int64_t{item} * lanes.ledger_bytes);
  }

 private:
  TF_DEVICE static int slot(const Round& round) { return round.index % kWindowSlots; }

  [[nodiscard]] TF_DEVICE Round round(int index) const {
    const int begin = index % lanes.slices * lanes.slice_bytes;
    return {index,
            index / lanes.slices * lanes.tokens,
            lanes.tokens,
            {begin, lesser(begin + lanes.slice_bytes, call_.row_bytes), true},
            call_.region.window + index % kWindowSlots * call_.region.window_slot_bytes,
            0,
            0};
  }

  [[nodiscard]] TF_DEVICE int64_t in_boxes(const Round& round, int64_t offset) const {
    return round.slot - call_.region.window + offset;
  }
  [[nodiscard]] TF_DEVICE std::byte* box(const Round& round, int64_t offset) const {
    return fabric_.boxes + in_boxes(round, offset);
  }

  /// Whether carriers copy their lanes to the window, since their node cannot reach the boxes.
  [[nodiscard]] TF_DEVICE bool copies_lanes() const {
    return carriers.hybrid && fabric_.boxes_in_region == 0;
  }

  [[nodiscard]] TF_DEVICE uint32_t cell_room(int lane) const {
    return lanes.tokens * (lane < lanes.shared ? lanes.shared_cells : lanes.reply_cells);
  }

  [[nodiscard]] TF_DEVICE Guest guest(const Round& round, Hop holder) const {
    std::byte* base = ex_.base(holder.rank);
    const int lane = holder.index;
    Guest found{base + round.slot + lanes.requests(lane), base + round.slot + lanes.cells(lane),
                cell_room(lane)};
    if (lane == 0 || copies_lanes()) return found;
    std::byte* boxes = carriers.hybrid ? base + fabric_.boxes_in_region : fabric_.boxes;
    found.requests = boxes + in_boxes(round, lanes.requests_in(lane));
    if (!carriers.hybrid) found.cells = box(round, lanes.replies_out(lane));
    return found;
  }

  [[nodiscard]] TF_DEVICE bool modes_agree(const Consensus& all) const {
    if (((all.any_flags & ~all.all_flags) & kHybrid) == 0) return true;
    int peer = 0;
    while (!ex_.present(peer) || ex_.has(peer, kHybrid) == carriers.hybrid) ++peer;
    const int own = carriers.hybrid ? 1 : 0;
    report<Machine>(call_, {ex_.epoch, kDisagrees, 0, kHandshake, peer, kShapeWords, own, 1 - own});
    return false;
  }

  [[nodiscard]] TF_DEVICE bool last_at(Stage stage, const Round& round) const {
    return link_.last_at(&link_.progress().arrivals[stage][slot(round)]);
  }

  /// A warp ends its part in a stage. The last one tells the node.
  TF_DEVICE void tell_node(Stage stage, const Round& round, int64_t flags) const {
    if (!last_at(stage, round)) return;
    Machine::release_fence();
    TF_ROLLED
    for (int rank = fabric_.first + m_.lane(); rank < fabric_.first + fabric_.size; rank += Machine::kLanes) {
      if (!carriers.takes_part(rank)) continue;
      Machine::store_flag(at<uint64_t>(ex_.base(rank), flags) + call_.rank,
                          stamp(ex_.epoch, round.index + 1));
      Machine::ring(control_of(ex_.base(rank)));
    }
  }

  [[nodiscard]] TF_DEVICE bool await_node(const Round& round, int64_t flags) const {
    bool failed = false;
    TF_ROLLED
    for (int rank = fabric_.first + m_.lane(); rank < fabric_.first + fabric_.size && !failed;
         rank += Machine::kLanes) {
      failed = carriers.takes_part(rank) &&
               !link_.reaches(at<uint64_t>(call_.base, flags) + rank, round.index + 1, rank);
    }
    failed = m_.any_in_warp(failed);
    m_.adopt_acquired();
    return !failed;
  }

  /// Waits until `arrives(index)` has succeeded for every index from 1 to `end`. One warp does that for all,
  /// because flags in host memory are slow to poll.
  template <class Arrives>
  [[nodiscard]] TF_DEVICE bool await_network(const Round& round, uint64_t* own, int end,
                                             Arrives arrives) const {
    if (Crew(m_).member == 0) {
      bool failed = false;
      TF_ROLLED
      for (int index = 1 + m_.lane(); index < end && !failed; index += Machine::kLanes)
        failed = !arrives(index);
      if (m_.any_in_warp(failed)) return false;
      link_.raise(own, round.index + 1);
    }
    return link_.await(own, round.index + 1);
  }

  template <class Stages>
  TF_DEVICE void open(const Round& round, Stages& stages) const {
    Crew(m_).share(round.tokens_of(call_.header.tokens), {0, 0}, round.index,
                   [&](int item, Piece /*piece*/) { stages.open(round, item); });
    if (!last_at(kOpen, round)) return;
    TF_ROLLED
    for (int party = m_.lane(); party < carriers.parties(); party += Machine::kLanes) {
      const Tally tally = *filled(round, party);
      *filled(round, party) = {};
      if (party == 0) link_.held(call_.base, slot(round))[0] = tally;
      const Hop carrier = party == 0 ? Hop{-1, 0} : carriers.carrier_for(party);
      if (carrier.rank < 0) continue;
      link_.post({carrier.rank,
                  kRequest + slot(round),
                  {stamp(ex_.epoch, round.index + 1), tally.value()},
                  in_boxes(round, lanes.requests_out(party)),
                  in_boxes(round, lanes.requests_in(carrier.index)),
                  int64_t{tally.records} * lanes.request_bytes});
    }
    link_.wake();
  }

  [[nodiscard]] TF_DEVICE bool admit(const Round& round) const {
    Tally* held = link_.held(call_.base, slot(round));
    const auto arrives = [&](int lane) {
      const int source = carriers.source_of(lane).rank;
      held[lane] = {};
      if (source < 0) return true;
      const Flag* flag = link_.flag(source, kRequest + slot(round));
      if (!link_.reaches(&flag->stamp, round.index + 1, source)) return false;
      held[lane] = Tally::of(Machine::load_relaxed(&flag->value));
      if (held[lane].records <= static_cast<uint32_t>(lanes.tokens) && held[lane].cells <= cell_room(lane))
        return true;
      link_.refuse(source);
      return false;
    };
    if (!await_network(round, &link_.progress().call.requested, carriers.lanes(), arrives)) return false;
    if (copies_lanes()) copy_lanes(round, held);
    tell_node(kAdmit, round, call_.region.posted);
    return true;
  }

  TF_DEVICE void copy_lanes(const Round& round, const Tally* held) const {
    constexpr int kChunk = 8192;
    const auto bytes = [&](int lane) {
      return lane == 0 ? 0 : int64_t{held[lane].records} * lanes.request_bytes;
    };
    link_.share_lists(
        carriers.lanes(), {}, 0,
        [&](int lane) { return static_cast<uint32_t>(ceil_div<int64_t>(bytes(lane), kChunk)); }, bytes,
        [&](int lane, int64_t total, int chunk, Piece /*piece*/) {
          const int64_t begin = int64_t{chunk} * kChunk;
          link_.copy(box(round, lanes.requests_in(lane) + begin),
                     call_.base + round.slot + lanes.requests(lane) + begin,
                     {0, static_cast<int>(lesser<int64_t>(kChunk, total - begin))});
        });
  }

  template <class Stages>
  [[nodiscard]] TF_DEVICE bool serve(const Round& round, Stages& stages) const {
    if (!await_node(round, call_.region.posted)) return false;
    // Each rank starts with another source, which spreads the load over the links.
    const auto source_at = [&](int turn) { return (call_.rank + turn) % call_.ranks; };
    link_.share_lists(
        call_.ranks, round.slice, round.index,
        [&](int turn) {
          if (!carriers.takes_part(source_at(turn))) return 0U;
          const Hop holder = carriers.holder_of(source_at(turn));
          return link_.held(ex_.base(holder.rank), slot(round))[holder.index].records;
        },
        [&](int turn) { return guest(round, carriers.holder_of(source_at(turn))); },
        [&](int turn, const Guest& found, int item, Piece /*piece*/) {
          stages.serve(round, source_at(turn), found, found.requests + int64_t{item} * lanes.request_bytes);
        });
    tell_node(kServe, round, call_.region.served);
    return true;
  }

  template <class Stages>
  [[nodiscard]] TF_DEVICE bool relay(const Round& round, Stages& stages) const {
    if (!await_node(round, call_.region.served)) return false;
    const Tally* held = link_.held(call_.base, slot(round));
    if constexpr (Stages::kCloses) {
      link_.share_lists(
          carriers.hybrid ? carriers.lanes() : 0, round.slice, round.index,
          [&](int lane) { return held[lane].records; },
          [&](int lane) { return guest(round, {call_.rank, lane}); },
          [&](int lane, const Guest& found, int item, Piece /*piece*/) {
            std::byte* sum = lane == 0
                                 ? reply(round, 0, item)
                                 : box(round, lanes.replies_out(lane) + int64_t{item} * lanes.cell_bytes);
            stages.relay(round, lane == 0 ? call_.rank : carriers.source_of(lane).rank, found,
                         found.requests + int64_t{item} * lanes.request_bytes, sum);
          });
    }
    if (!last_at(kRelay, round)) return true;
    TF_ROLLED
    for (int lane = 1 + m_.lane(); lane < carriers.lanes(); lane += Machine::kLanes) {
      const Hop source = carriers.source_of(lane);
      if (source.rank < 0) continue;
      link_.post({source.rank,
                  kReply + slot(round),
                  {stamp(ex_.epoch, round.index + 1), 0},
                  in_boxes(round, lanes.replies_out(lane)),
                  in_boxes(round, lanes.replies_in(source.index)),
                  int64_t{carriers.hybrid ? held[lane].records : held[lane].cells} * lanes.cell_bytes});
    }
    link_.wake();
    link_.raise(&link_.progress().call.relayed, round.index + 1);
    return true;
  }

  template <class Stages>
  [[nodiscard]] TF_DEVICE bool close(const Round& round, Stages& stages) const {
    const auto arrives = [&](int party) {
      const int carrier = carriers.carrier_for(party).rank;
      return carrier < 0 ||
             link_.reaches(&link_.flag(carrier, kReply + slot(round))->stamp, round.index + 1, carrier);
    };
    if (!await_network(round, &link_.progress().call.replied, carriers.parties(), arrives)) return false;
    if (!link_.await(&link_.progress().call.relayed, round.index + 1)) return false;
    if constexpr (Stages::kCloses) {
      Crew(m_).share(round.tokens_of(call_.header.tokens), round.slice, round.index,
                     [&](int item, Piece piece) { stages.close(round, item, piece); });
    }
    return true;
  }

  const Link<Machine>& link_;
  Exchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  const Fabric& fabric_;
};

}  // namespace tokenferry::protocol::net
