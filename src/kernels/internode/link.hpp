// One thread's view of the network during a call: posts, and the handshake with other nodes.
//
// The base of a rank on another node is this rank's own. The usual code therefore leaves this rank's header,
// counts and failure in its own region, and this file carries them on and brings in those of the others.
#pragma once

#include "kernels/sync/handshake.hpp"
#include "kernels/sync/rounds.hpp"
#include "wire/channels.hpp"

namespace tokenferry::protocol::net {

template <class Machine>
struct Link {
  Exchange<Machine>& ex;
  Machine& m;
  const Call& call;
  const NetContext& context;

  TF_DEVICE Link(Exchange<Machine>& exchange, const NetContext& given)
      : ex(exchange), m(ex.m), call(ex.call), context(given) {}

  [[nodiscard]] TF_DEVICE Progress& progress() const { return *at<Progress>(call.base, context.progress); }
  [[nodiscard]] TF_DEVICE int node_of(int rank) const {
    return at<int32_t>(call.base, context.node_of)[rank];
  }
  [[nodiscard]] TF_DEVICE int first_rank(int node) const {
    return at<int32_t>(call.base, context.first_ranks)[node];
  }
  /// This rank's ordinal among those outside `node`.
  [[nodiscard]] TF_DEVICE int ordinal_at(int node) const {
    return node > context.node ? call.rank : call.rank - (first_rank(node + 1) - first_rank(node));
  }
  [[nodiscard]] TF_DEVICE Tally* filled(int slot) const {
    return at<Tally>(call.base, context.filled) + slot * (1 + context.outsiders);
  }
  [[nodiscard]] TF_DEVICE Tally* held(std::byte* owner, int slot) const {
    return at<Tally>(owner, context.held) + slot * (1 + context.outsiders);
  }
  [[nodiscard]] TF_DEVICE Flag* flag(int from, int signal) const {
    return context.flag(slot_of(ex.epoch), call.ranks, from, signal);
  }

  /// `wake` must follow.
  TF_DEVICE void post(const Put& put) const { net::post<Machine>(context, call.base, put); }
  TF_DEVICE void wake() const { Machine::wake(context.wake); }

  /// A warp ends its part in some work. True in the last one, which has then acquired the writes of all.
  [[nodiscard]] TF_DEVICE bool last_at(uint32_t* counter) const {
    m.drain();
    m.sync_warp();
    const auto warps = static_cast<uint32_t>(m.blocks() * m.warps());
    const bool last = m.lane() == 0 && Machine::add(counter, 1) + 1 == warps;
    if (last) Machine::store_flag(counter, 0U);
    return m.any_in_warp(last);
  }

  /// A warp raises a flag for the other warps of this rank.
  TF_DEVICE void raise(uint64_t* own, uint32_t step) const {
    m.sync_warp();
    if (m.lane() != 0) return;
    Machine::release_fence();
    Machine::store_flag(own, stamp(ex.epoch, step));
  }

  /// A warp waits for such a flag.
  [[nodiscard]] TF_DEVICE bool await(const uint64_t* own, uint32_t step) const {
    const bool failed = m.any_in_warp(m.lane() == 0 && !reaches(own, step, call.rank));
    m.adopt_acquired();
    return !failed;
  }

  [[nodiscard]] TF_DEVICE bool reaches(const uint64_t* awaited, uint32_t step, int peer) const {
    return wait_for<Machine>(call, {awaited, stamp(ex.epoch, step), peer, kTransfer, false, 0}) ==
           Waited::kReached;
  }

  /// Fails the call because a size or an index from `peer` is out of range.
  TF_DEVICE void refuse(int peer) const {
    report<Machine>(call, {ex.epoch, kGarbled, 0, kTransfer, peer, 0, 0, 0});
  }

  /// Every block starts the sending half here, before it announces anything.
  TF_DEVICE void prepare() const {
    if (m.block() != 0) return;
    if (m.thread() == 0) progress().call = {};
    TF_ROLLED
    for (int index = m.thread(); index < kStagingSlots * (1 + context.outsiders); index += m.threads())
      filled(0)[index] = {};
  }

  /// Every block calls this after the announcement to the node. A mailbox call packs its mail meanwhile.
  template <class Pack>
  [[nodiscard]] TF_DEVICE bool send_header(Pack pack) const {
    if (!ex.await_own(ex.call_flag(call.base, call.region.arrived, call.rank), kPlanning)) return false;
    m.adopt_acquired();
    if (ex.agreed.mailbox != 0) pack();
    if (ex.agreed.mailbox != 0 ? last_at(&progress().call.packers) : m.block() == 0 && m.warp() == 0)
      post_headers();
    return true;
  }

  /// Every block calls this before the handshake, which then finds the other nodes' headers in their places.
  [[nodiscard]] TF_DEVICE bool await_headers() const {
    if (m.block() != 0) return ex.await_own(&progress().call.heard, kHandshake);
    if (!await_outsiders()) return false;
    const int words = header_words();
    TF_ROLLED
    for (int index = m.thread(); index < (call.ranks - context.size) * words; index += m.threads()) {
      const int rank = context.outsider(index / words);
      const int word = index % words;
      if (ex.linked(rank))
        *word_in_region(rank, word) = at<int32_t>(context.headers, header_offset(rank))[word];
    }
    for (int index = m.thread(); index < kStages * kStagingSlots; index += m.threads())
      progress().arrivals[index / kStagingSlots][index % kStagingSlots] = 0;
    m.sync_block();
    if (m.thread() == 0) ex.raise_own(&progress().call.heard);
    return true;
  }

  /// The records that fit a channel of the mail.
  [[nodiscard]] TF_DEVICE uint32_t mail_room() const {
    return static_cast<uint32_t>(
        lesser<int64_t>(context.mail_channel_bytes / mail_record_bytes(call), kMaxRows));
  }

  /// Returns the next free record of the mail to `rank`, or null.
  [[nodiscard]] TF_DEVICE std::byte* claim_mail(int rank) const {
    const int ordinal = context.ordinal_of(rank);
    const uint32_t index = Machine::add(&filled(0)[1 + ordinal].records, 1);
    // A peer whose tokens do not fit rejects the call.
    if (index >= mail_room()) return nullptr;
    return context.boxes + context.mail_channel(slot_of(ex.epoch), false, ordinal) +
           index * mail_record_bytes(call);
  }

  /// Calls `work(source, record, piece)` for this warp's share of the mail from other nodes.
  template <class Work>
  TF_DEVICE void share_mail(Work work) const {
    const int64_t record_bytes = mail_record_bytes(call);
    share_lists(
        call.ranks - context.size, {0, call.row_bytes}, 0,
        [&](int ordinal) {
          if (!ex.present(context.outsider(ordinal))) return 0U;
          const uint32_t records = held(call.base, 0)[1 + ordinal].records;
          if (records <= mail_room()) return records;
          refuse(context.outsider(ordinal));
          return 0U;
        },
        [&](int ordinal) { return context.boxes + context.mail_channel(slot_of(ex.epoch), true, ordinal); },
        [&](int ordinal, std::byte* records, int item, Piece piece) {
          work(context.outsider(ordinal), records + item * record_bytes, piece);
        });
  }

  /// Calls `work(list, locate(list), item, piece)` for this warp's share of the `length(list)` items of each
  /// list. The shares go on from one list to the next, so short lists spread over all warps.
  template <class Length, class Locate, class Work>
  TF_DEVICE void share_lists(int lists, Piece whole, int turn, Length length, Locate locate,
                             Work work) const {
    const WarpScheduler scheduler(m);
    int skipped = turn % scheduler.size;
    TF_ROLLED
    for (int first = 0; first < lists; first += Machine::kLanes) {
      const uint32_t own = first + m.lane() < lists ? length(first + m.lane()) : 0U;
      TF_ROLLED
      for (int list = first; list < lesser(lists, first + Machine::kLanes); ++list) {
        const auto items = static_cast<int>(m.broadcast(own, list - first));
        int item = (scheduler.member + scheduler.size - skipped) % scheduler.size;
        skipped = (skipped + items) % scheduler.size;
        if (item >= items) continue;
        const auto place = locate(list);
        TF_ROLLED
        for (; item < items; item += scheduler.size)
          work(list, place, item, Piece{whole.begin, whole.end, true});
      }
    }
  }

  /// Every thread ends a call here.
  TF_DEVICE void finish(bool succeeded) const {
    m.drain();
    m.sync_block();
    TF_ROLLED
    for (int ordinal = m.thread(); call.half != kSend && ordinal < call.ranks - context.size;
         ordinal += m.threads()) {
      // A peer that gave up, or went on without this rank, may have overwritten what the block has read.
      // `ex.finish` fails the call if it finds either.
      const int rank = context.outsider(ordinal);
      if (!ex.linked(rank)) continue;
      note_gave_up(rank);
      if (!reached(Machine::load_acquire(&flag(rank, kMail)->stamp), stamp(ex.epoch)))
        Machine::store_flag(ex.call_flag(call.base, call.region.arrived, rank), uint64_t{0});
    }
    if (m.warp() == 0) spread_failure();
    ex.finish(succeeded && Machine::load_relaxed(&ex.control->failed) != failure_mark(ex.epoch), false);
  }

 private:
  static constexpr int kHeaderWords = sizeof(Header) / 4;

  TF_DEVICE void note_gave_up(int rank) const {
    const uint64_t told = Machine::load_acquire(&call.host->gave_up[slot_of(ex.epoch)][rank]);
    if (reached(told, stamp(ex.epoch)))
      Machine::store_flag(gave_up_flag(call, call.base, ex.epoch, rank), told);
  }

  [[nodiscard]] TF_DEVICE int64_t header_offset(int rank) const {
    return (slot_of(ex.epoch) * call.ranks + rank) * context.header_bytes;
  }
  [[nodiscard]] TF_DEVICE int header_words() const {
    return kHeaderWords + (ex.plans() ? ex.agreed.experts + call.ranks : 0);
  }
  [[nodiscard]] TF_DEVICE int32_t* word_in_region(int rank, int word) const {
    return word < kHeaderWords ? reinterpret_cast<int32_t*>(ex.header(call.base, rank)) + word
                               : ex.counts(call.base, rank) + (word - kHeaderWords);
  }

  TF_DEVICE void post_headers() const {
    const int64_t own = header_offset(call.rank);
    TF_ROLLED
    for (int word = m.lane(); word < header_words(); word += Machine::kLanes)
      at<int32_t>(context.headers, own)[word] = *word_in_region(call.rank, word);
    m.sync_warp();
    TF_ROLLED
    for (int ordinal = m.lane(); ordinal < call.ranks - context.size; ordinal += Machine::kLanes) {
      const int peer = context.outsider(ordinal);
      if (!ex.linked(peer)) continue;
      const Flag raised{stamp(ex.epoch),
                        ex.agreed.mailbox != 0 ? lesser(filled(0)[1 + ordinal].records, mail_room()) : 0};
      if (raised.value != 0) {
        post({peer, kMail, raised, context.mail_channel(slot_of(ex.epoch), false, ordinal),
              context.mail_channel(slot_of(ex.epoch), true, ordinal_at(node_of(peer))),
              static_cast<int64_t>(raised.value) * mail_record_bytes(call)});
      }
      post({peer, kHeader, raised, own, own, int64_t{4} * header_words()});
    }
    wake();
  }

  [[nodiscard]] TF_DEVICE bool await_outsiders() const {
    const uint64_t since = Machine::now_ns();
    bool failed = false;
    TF_ROLLED
    for (int ordinal = m.thread(); ordinal < call.ranks - context.size && !failed; ordinal += m.threads()) {
      const int rank = context.outsider(ordinal);
      if (!ex.linked(rank)) continue;
      Flag* heard = flag(rank, kHeader);
      const int64_t start = Machine::cycles();
      const Waited waited = wait_for<Machine>(
          call, {&heard->stamp, stamp(ex.epoch), rank, kHandshake, call.mask_on_timeout != 0, since});
      if (call.wait_cycles != nullptr) call.wait_cycles[rank] += Machine::cycles() - start;
      if (waited == Waited::kSilent) {
        at<int32_t>(call.base, call.region.mask)[rank] = 1;
        post({rank, kGaveUp, {gave_up_stamp(ex.epoch, kTimedOut, rank), 0}});
        wake();
      }
      failed = waited == Waited::kFailed;
      if (waited != Waited::kReached) continue;
      held(call.base, 0)[1 + ordinal] = Tally::of(Machine::load_relaxed(&heard->value));
      // Zeroing the region restarts the epochs, and does not reach this flag.
      Machine::store_flag(&heard->stamp, uint64_t{0});
      *ex.call_flag(call.base, call.region.arrived, rank) = stamp(ex.epoch);
      note_gave_up(rank);
    }
    return !m.any_in_block(failed);
  }

  /// A warp tells the other nodes if this rank has given up.
  TF_DEVICE void spread_failure() const {
    const auto epoch = static_cast<uint32_t>(ex.epoch);
    const uint64_t* own = gave_up_flag(call, call.base, ex.epoch, call.rank);
    const bool tells = m.lane() == 0 && reached(Machine::load_acquire(own), stamp(ex.epoch)) &&
                       Machine::exchange(&progress().call.told_epoch, epoch) != epoch;
    if (!m.any_in_warp(tells)) return;
    TF_ROLLED
    for (int ordinal = m.lane(); ordinal < call.ranks - context.size; ordinal += Machine::kLanes) {
      const int peer = context.outsider(ordinal);
      if (ex.linked(peer)) post({peer, kGaveUp, {Machine::load_relaxed(own), 0}});
    }
    wake();
  }
};

}  // namespace tokenferry::protocol::net
