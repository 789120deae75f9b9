// One thread's view of one call: its epoch, its peers, and the signals between them.
#pragma once

#include "comm/changed_ids.hpp"
#include "comm/masks.hpp"
#include "comm/poison.hpp"

namespace tokenferry::protocol {

/// What a block that failed adds to the count of exits, beside itself.
inline constexpr uint32_t kOneFailure = 1U << 16U;

/// One thread makes the call the latest of its rank.
template <class Machine>
TF_DEVICE void advance_epoch(const Call& call, uint64_t epoch) {
  count_call<Machine>(call);
  Control* control = control_of(call.base);
  if (call.half == kSend) control->split_epoch[call.split_slot] = epoch;
  if (call.half != kReceive) control->epoch = epoch;
  if (call.half != kReceive || control->epoch == epoch) control->unreceived = call.half == kSend ? 1 : 0;
}

/// A warp zeroes the slots of a call.
template <class Machine>
TF_DEVICE_COLD void wipe_packets(const Call& call, uint64_t epoch) {
  const auto wipe = [&](int64_t first, int64_t bytes) {
    TF_ROLLED
    for (int64_t index = Machine::lane(); index < bytes / int64_t{sizeof(Packet)}; index += Machine::kLanes)
      Machine::store_packet(at<Packet>(call.base, first) + index, {});
  };
  const int64_t room = packet_room(call.region, call.ranks);
  if (room <= 0) return;
  wipe(message_slot(call.region, call.ranks, epoch), message_slot_bytes(call.ranks));
  wipe(packet_row_slot(call.region, call.ranks, epoch), room);
}

template <class Machine>
struct Exchange {
  Machine& m;
  const Call& call;
  const Fingerprint& agreed;
  Control* control;
  uint64_t epoch;
  /// A copy of every rank's header, valid after the handshake. Those of masked ranks are zero.
  Header* peers;
  /// Each linked rank's base, else null; valid from the block's first barrier until the handshake.
  std::byte** links;
  /// The plan's tables, or the block's copy of them.
  int32_t* tables;
  /// The rest of the block's scratch. Planning, then the tables, then the warps use it in turn.
  std::byte* work;
  int work_bytes;
  int64_t crossed_bytes = 0;

  TF_DEVICE Exchange(Machine& machine, const Call& arguments)
      : m(machine), call(arguments), agreed(call.header.fingerprint), control(control_of(call.base)) {
    const Scratch scratch = Scratch::of(call.ranks, call.tables.routes);
    links = at<std::byte*>(m.scratch(), 0);
    peers = call.ranks > kScratchHeaders ? at<Header>(call.base, call.region.snapshot)
                                         : at<Header>(m.scratch(), scratch.headers);
    tables = copies_tables() ? at<int32_t>(m.scratch(), scratch.tables) : call.plan;
    work = m.scratch() + scratch.work;
    work_bytes = m.scratch_bytes() - scratch.work;
    m.await_earlier_work(call);
    epoch = call.half == kReceive ? control->split_epoch[call.split_slot] : next_epoch(control->epoch);
    TF_ROLLED
    for (int rank = spare_thread(); rank < call.ranks; rank += m.threads()) {
      std::byte* peer = base_of(call, rank);
      links[rank] = linked(rank) ? peer : nullptr;
      if (TF_RARELY(!linked(rank)) && call.mask_on_timeout != 0 && m.block() == 0 && sends())
        go_on_without<Machine>(call, epoch, rank);
      // Peers on the low-latency algorithm learn at once that they must fall back, and plan while this does.
      if (m.block() == 0 && call.half != kReceive && linked(rank) && packet_room(call.region, call.ranks) > 0)
        Machine::store_packet(&message_of(call, peer, epoch, call.rank)->header, {{}, tag_of(epoch)});
    }
  }

  [[nodiscard]] TF_DEVICE bool sends() const { return (call.half & kSend) != 0; }

  /// Numbers the threads from the block's end, whose warps have the least to do in a small call.
  [[nodiscard]] TF_DEVICE int spare_thread() const { return m.threads() - 1 - m.thread(); }

  [[nodiscard]] TF_DEVICE bool copies_tables() const { return call.tables.routes <= kScratchTableWords; }

  /// The block copies the tables, if it keeps a copy, from the plan or to it. A barrier must lie between this
  /// and their other use.
  TF_DEVICE void copy_tables(bool to_plan) const {
    if (!copies_tables()) return;
    auto* stored = reinterpret_cast<Route*>(call.plan);
    auto* copy = reinterpret_cast<Route*>(tables);
    TF_ROLLED
    for (int index = m.thread(); index < call.tables.routes / 4; index += m.threads()) {
      (to_plan ? stored : copy)[index] = (to_plan ? copy : stored)[index];
    }
  }

  [[nodiscard]] TF_DEVICE int32_t* table(int32_t offset) const { return tables + offset; }
  [[nodiscard]] TF_DEVICE int64_t* wide_table(int32_t offset) const {
    return reinterpret_cast<int64_t*>(table(offset));
  }
  [[nodiscard]] TF_DEVICE Route* routes_of(int64_t token) const {
    return reinterpret_cast<Route*>(call.plan + call.tables.routes) + token * agreed.top_k;
  }
  [[nodiscard]] TF_DEVICE int local_experts() const { return call.placement.experts_on(call.rank); }
  [[nodiscard]] TF_DEVICE bool plans() const {
    return agreed.operation == kPlan || agreed.operation == kPlanAndDispatch;
  }

  /// A rank that masks itself sits the call out.
  [[nodiscard]] TF_DEVICE bool masked(int rank) const {
    const int32_t* mask = at<int32_t>(call.base, call.region.mask);
    return (mask[rank] | mask[call.rank]) != 0;
  }
  /// Whether signals go to and come from `rank`. A rank always signals itself, which joins its blocks.
  [[nodiscard]] TF_DEVICE bool linked(int rank) const { return rank == call.rank || !masked(rank); }

  // These need the handshake.
  [[nodiscard]] TF_DEVICE bool present(int rank) const { return peers[rank].fingerprint.operation != 0; }
  [[nodiscard]] TF_DEVICE std::byte* base(int rank) const { return call.base + peers[rank].base; }
  [[nodiscard]] TF_DEVICE bool has(int rank, HeaderFlag flag) const {
    return (peers[rank].flags & flag) != 0;
  }

  [[nodiscard]] TF_DEVICE int64_t mailbox_offset() const {
    return call.region.mailbox + slot_of(epoch) * call.region.mailbox_slot_bytes;
  }
  /// The counts from rank `from`, in the region at `owner`.
  [[nodiscard]] TF_DEVICE int32_t* counts(std::byte* owner, int from) const {
    return at<int32_t>(owner, call.region.counts + slot_of(epoch) * call.region.counts_slot_bytes) +
           from * (agreed.experts + call.ranks);
  }
  [[nodiscard]] TF_DEVICE Header* header(std::byte* owner, int from) const {
    return at<Header>(owner, call.region.headers) + slot_of(epoch) * call.ranks + from;
  }

  /// One of the `flags` that have a slot per call.
  [[nodiscard]] TF_DEVICE uint64_t* call_flag(std::byte* owner, int64_t flags, int from) const {
    return at<uint64_t>(owner, flags) + slot_of(epoch) * call.ranks + from;
  }

  /// Counts one of `total` arrivals, releasing the caller's writes. True for the last, who acquires them all.
  [[nodiscard]] TF_DEVICE bool arrive(int counter, int total) const {
    if (total == 1) return true;
    uint32_t* count = &control->counters[counter];
    if (Machine::add(count, 1) + 1 != static_cast<uint32_t>(total)) return false;
    Machine::store_flag(count, 0U);
    return true;
  }

  /// A warp raises this rank's flag at every present rank from `first` up to `end`.
  TF_DEVICE void signal(int64_t flags, uint32_t step, int first, int end) const {
    Machine::release_fence();
    TF_ROLLED
    for (int rank = first + m.lane(); rank < end; rank += Machine::kLanes) {
      if (rank != call.rank && !present(rank)) continue;
      Machine::store_flag(at<uint64_t>(base(rank), flags) + call.rank, stamp(epoch, step));
      Machine::ring(control_of(base(rank)));
    }
  }

  /// A warp waits for the flags of those ranks.
  [[nodiscard]] TF_DEVICE bool await(int64_t flags, uint32_t step, int first, int end) const {
    bool failed = false;
    TF_ROLLED
    for (int rank = first + m.lane(); rank < end && !failed; rank += Machine::kLanes) {
      if (rank != call.rank && !present(rank)) continue;
      const Wait wait{at<uint64_t>(call.base, flags) + rank, stamp(epoch, step), rank, kTransfer, false, 0};
      failed = wait_for<Machine>(call, wait) != Waited::kReached;
    }
    failed = m.any_in_warp(failed);
    m.adopt_acquired();
    return !failed;
  }

  /// A block waits for a flag that another block of this rank raises.
  [[nodiscard]] TF_DEVICE bool await_own(const uint64_t* flag, Phase phase) const {
    const Wait wait{flag, stamp(epoch), call.rank, phase, false, 0};
    return !m.any_in_block(m.thread() == 0 && wait_for<Machine>(call, wait) != Waited::kReached);
  }

  TF_DEVICE void raise_own(uint64_t* flag) const {
    Machine::release_fence_within_rank();
    Machine::store_flag(flag, stamp(epoch));
  }

  /// A block waits until every block of every other rank is done with this rank's memory.
  [[nodiscard]] TF_DEVICE bool await_done() const {
    constexpr int kWidth = lesser(16, Machine::kLanes);  // Threads per rank.
    bool failed = false;
    TF_ROLLED
    for (int rank = m.thread() / kWidth; rank < call.ranks; rank += m.threads() / kWidth) {
      TF_ROLLED
      for (int block = m.thread() % kWidth; rank != call.rank && block < peers[rank].blocks && !failed;
           block += kWidth) {
        const uint64_t* flag = at<uint64_t>(call.base, call.region.done) + block * call.ranks + rank;
        failed =
            wait_for<Machine>(call, {flag, stamp(epoch), rank, kCompletion, false, 0}) != Waited::kReached;
      }
    }
    return !m.any_in_block(failed);
  }

  /// A block makes sure that no peer left the call while this rank was still reading its memory.
  [[nodiscard]] TF_DEVICE bool peers_stayed() const {
    bool left = false;
    TF_ROLLED
    for (int rank = spare_thread(); rank < call.ranks && !left; rank += m.threads()) {
      if (rank == call.rank || !present(rank)) continue;
      const uint64_t gave_up = word_of_leaving<Machine>(call, epoch, rank);
      const uint64_t arrived = Machine::load_relaxed(call_flag(call.base, call.region.arrived, rank));
      left = gave_up != 0 || !reached(arrived, stamp(epoch));
      if (left) report_leaving<Machine>(call, epoch, rank);
    }
    return !m.any_in_block(left);
  }

  /// Every thread ends a call here, and the last block completes it. If `closing`, each block tells the peers
  /// that it is done with their memory, and the last waits for the same from them.
  TF_DEVICE void finish(bool succeeded, bool closing) {
    if (call.crossed_bytes != nullptr && crossed_bytes != 0)
      Machine::accumulate(call.crossed_bytes, crossed_bytes);
    // A call that makes its plan has counted its rows there.
    if (agreed.operation == kDispatch && succeeded && call.half != kSend && m.block() == 0) {
      TF_ROLLED
      for (int local = spare_thread(); local < local_experts(); local += m.threads())
        count_rows<Machine>(call, local, table(call.tables.expert_counts)[local]);
    }
    if (TF_RARELY(call.combine.active_are_ids) && succeeded && call.half != kSend)
      succeeded = !refuses_changed_ids<Machine>(call, epoch, m.block() * m.threads() + m.thread(),
                                                m.blocks() * m.threads());
    m.drain();
    succeeded = !m.any_in_block(!succeeded);
    m.let_next_start();
    TF_ROLLED
    for (int rank = spare_thread(); succeeded && closing && rank < call.ranks; rank += m.threads()) {
      if (rank == call.rank || !present(rank)) continue;
      Machine::release_fence();
      Machine::store_flag(at<uint64_t>(base(rank), call.region.done) + m.block() * call.ranks + call.rank,
                          stamp(epoch));
      Machine::ring(control_of(base(rank)));
    }
    uint32_t exits = 0;
    if (m.thread() == 0) {
      exits = succeeded ? 1 : 1 + kOneFailure;
      if (m.blocks() > 1) exits += Machine::add(&control->counters[kExits], exits);
    }
    if (!m.any_in_block(exits % kOneFailure == static_cast<uint32_t>(m.blocks()))) return;
    succeeded = !m.any_in_block(exits >= kOneFailure) && (call.half == kSend || peers_stayed()) &&
                (!closing || await_done());
    if (TF_RARELY(!succeeded)) {
      poison_outputs<Machine>(call, m.thread(), m.threads());
      if (m.thread() == 0 && call.planning.report_counts != 0) call.host->planned = 0;
      if (m.thread() == 0 && call.mask_on_timeout != 0) clear_suspects(call);
    }
    if (m.warp() != 0) return;
    if (TF_RARELY(wipes_packets(epoch)) && call.half != kReceive) wipe_packets<Machine>(call, epoch);
    for (int counter = m.lane(); counter < kCounters; counter += Machine::kLanes)
      control->counters[counter] = 0;
    if (m.lane() != 0) return;
    control->failed = 0;
    control->bad_choice = 0;
    advance_epoch<Machine>(call, epoch);
  }
};

}  // namespace tokenferry::protocol
