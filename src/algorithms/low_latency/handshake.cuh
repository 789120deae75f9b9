// How the ranks of a call that is not split agree, in packets.
//
// Every rank posts one header to every rank, with the ways that it offers. It then tries those ways in a
// fixed order, and one goes ahead only if all headers match and offer it. Anything out of the ordinary (a
// peer with a large batch, a mismatch, a bad id) ends all of them on all ranks, before any output is written.
// The throughput algorithm then does the call under the same epoch, or says what is wrong.
#pragma once

#include "algorithms/low_latency/block.cuh"

namespace tokenferry::low_latency {

/// Loading all slots needs no epoch, and so saves a trip.
struct GaveUpFlags {
  uint64_t of_slot[kCallSlots];

  TF_DEVICE static GaveUpFlags of(const Call& call, uint32_t rank) {
    const uint64_t* first = at<uint64_t>(call.low_latency.base, call.region.gave_up) + rank;
    GaveUpFlags flags{};
    for (uint32_t slot = 0; slot < kCallSlots; ++slot)
      flags.of_slot[slot] = Machine::load_relaxed(first + slot * call.low_latency.ranks);
    return flags;
  }

  [[nodiscard]] TF_DEVICE uint64_t any() const { return of_slot[0] | of_slot[1] | of_slot[2] | of_slot[3]; }

  [[nodiscard]] TF_DEVICE bool leave(uint64_t epoch) const {
    bool left = false;
    for (const uint64_t flag : of_slot) left |= leaves(flag, epoch);
    return left;
  }
};

/// Whether this warp tells the peers that they may use its rank's tensors.
TF_DEVICE bool posts_ready() { return (warp() == kSignalWarp) & (block() == blocks() - 1); }

/// That warp releases the work of earlier kernels before it loads anything, since a fence waits for its
/// loads. Meanwhile the other warps fetch the same lines.
TF_DEVICE void release_earlier_work() {
  if (posts_ready()) Machine::release_fence();
}

/// One thread's view of the group. In every warp, a lane stands for the rank of its number.
class Handshake {
 public:
  const Call& call;
  const LowLatency& args;
  bool failed = false;  // This thread has given up a wait.

  /// Starts loads, so a caller should start its own before it uses anything else here.
  TF_DEVICE explicit Handshake(const Call& whole)
      : call(whole),
        args(whole.low_latency),
        last_epoch_(ptx::load_now(&control_of(args.base)->epoch)),
        unreceived_(ptx::load_now(&control_of(args.base)->unreceived)),
        error_hash_(ptx::load_now(&control_of(args.base)->error_hash)),
        masked_(ptx::load_now(args.mask + lane_rank())),
        base_(ptx::load_now(args.bases + lane_rank())) {}

  [[nodiscard]] TF_DEVICE uint64_t epoch() const { return next_epoch(last_epoch_); }
  [[nodiscard]] TF_DEVICE uint32_t tag() const { return tag_of(last_epoch_ + 1); }

  /// The lanes past the last rank repeat it.
  [[nodiscard]] TF_DEVICE uint32_t lane_rank() const { return lesser(lane(), args.ranks - 1); }
  /// Of this lane's rank.
  [[nodiscard]] TF_DEVICE std::byte* base() const { return reinterpret_cast<std::byte*>(base_); }

  /// A warp gets a bit for each rank that is not masked, or none if this one is.
  [[nodiscard]] TF_DEVICE uint32_t linked() const {
    const uint32_t ranks = __ballot_sync(kAllLanes, (masked_ == 0) & (lane() < args.ranks));
    return has_bit(ranks, args.rank) ? ranks : 0;
  }

  TF_DEVICE void store_links() const {
    const bool is_linked = has_bit(linked(), lane());
    if (warp() == 0) links()[lane()] = is_linked ? base() : nullptr;
  }

  [[nodiscard]] TF_DEVICE Message* message(std::byte* owner, uint32_t from) const {
    return in_packets<Message>(owner, tag() % kCallSlots * args.message_slot_bytes, from);
  }
  [[nodiscard]] TF_DEVICE Packet* row_packet(std::byte* owner, uint32_t index) const {
    return in_packets<Packet>(
        owner, kCallSlots * args.message_slot_bytes + tag() % kPacketRowSlots * args.row_slot_bytes, index);
  }
  /// A warp gets a bit for each rank whose slot of rows it may write. Before this rank has received the last
  /// call, a peer may still be reading the one before it there.
  [[nodiscard]] TF_DEVICE uint32_t takers_of_rows() const { return linked() & (unreceived_ - 1); }

  /// One warp decides for all blocks, in the first way that its rank tries. They learn of it from the header.
  [[nodiscard]] TF_DEVICE bool posts_header(Offer way) const {
    return (warp() == kSignalWarp) & (block() == 0) & ((args.offers.bits & (way - 1)) == 0);
  }

  TF_DEVICE void post_header(uint32_t agreed) const {
    post_header(agreed, [&] { return args.offers.bits; });
  }

  /// All ranks must have the same `agreed`, such as a plan's id. `offers()` may withdraw some of the host's.
  template <class OwnOffers>
  TF_DEVICE void post_header(uint32_t agreed, OwnOffers offers) const {
    Control* control = control_of(args.base);
    const uint32_t stale_from = Machine::load_relaxed(&control->stale_packets_from);
    const uint64_t arrived = Machine::load_relaxed(at<uint64_t>(args.base, call.region.arrived) +
                                                   (lane() % kCallSlots * args.ranks + args.rank));
    const uint64_t gave_up = GaveUpFlags::of(call, lane_rank()).any();
    const uint32_t ranks = linked();
    bool declines = wipes_packets(last_epoch_ + 1) | (tag() - stale_from < kCallSlots);
    // Headers free the slots of the call before the last, so they must release what it read without packets.
    const bool owes_release =
        (static_cast<uint32_t>(arrived >> kStepBits) == static_cast<uint32_t>(last_epoch_ - 1)) &
        (arrived != 0);
    if (TF_RARELY(__any_sync(kAllLanes, (gave_up != 0) | owes_release)))
      declines |= settle(call, epoch(), ranks, owes_release);
    const uint32_t offered = declines ? 0 : offers() & ~(unreceived_ * kSendsPackets);
    const Packet header{{args.fingerprint_hash[0], digest(ranks) ^ agreed, offered}, tag()};
    if (has_bit(ranks, lane())) ptx::store_packet(&message(base(), args.rank)->header, header);
    ptx::store_flag_if(lane() == 0, &control->begun, epoch());
    if (TF_RARELY(args.times_waits != 0)) time_waits(call, epoch(), ranks);
  }

  /// What a thread has received from one rank.
  struct Received {
    bool agrees;
    Offers offers;
    Packet packet;
  };

  /// Whole warps call this. Unless `source` is masked, a thread waits for its header and, if that agrees on
  /// `way` and `expects(offers)`, for the packet at `place`. `leads` is set in one thread for each source.
  template <class Expects>
  [[nodiscard]] TF_DEVICE Received receive(Offer way, uint32_t agreed, uint32_t source, bool leads,
                                           const Packet* place, Expects expects) {
    const uint32_t ranks = linked();
    const uint32_t wanted = digest(ranks) ^ agreed;
    const Packet* header_place = ptx::settled(&message(args.base, source)->header);
    place = ptx::settled(place);
    Received got{ranks != 0, {0}, {}};
    if (!has_bit(ranks, source)) return got;
    TF_ROLLED
    for (int tries = Machine::kSpins;; --tries) {
      const Packet header = ptx::load_packet(header_place);
      got.packet = ptx::load_packet(place);
      got.offers = {header.word[2]};
      got.agrees =
          (header.word[0] == args.fingerprint_hash[0]) & (header.word[1] == wanted) & got.offers.has(way);
      const bool posted = header.tag == tag();
      if (posted & ((got.packet.tag == tag()) | !got.agrees | !expects(got.offers))) return got;
      if (TF_RARELY(tries <= 0) &&
          !await_long(posted ? place : header_place, source, posted ? kTransfer : kHandshake, leads))
        return got;
    }
  }

  /// A thread loads the `packets` that are `wanted` together, until all have this call's tag. The others are
  /// zero.
  template <uint32_t kCount, class Wanted, class Place, class Peer>
  TF_DEVICE void await_all(Packet (&packets)[kCount], Wanted wanted, Place place, Peer peer) {
    // After a long wait it starts afresh, so that no packet takes registers during that call.
    TF_ROLLED
    for (;;) {
      for (uint32_t i = 0; i < kCount; ++i) packets[i] = {{}, tag() + (wanted(i) ? 1 : 0)};
      TF_ROLLED
      for (int tries = 0; tries < Machine::kSpins; ++tries) {
        uint32_t missing = 0;
        for (uint32_t i = 0; i < kCount; ++i) {
          if (packets[i].tag != tag()) packets[i] = ptx::load_packet(place(i));
        }
        for (const Packet& packet : packets) missing |= packet.tag ^ tag();
        if (!TF_RARELY(missing != 0)) return;
      }
      uint32_t late = 0;
      const Packet* late_place = place(0);
      for (uint32_t i = 1; i < kCount; ++i) {
        if (packets[i].tag == tag()) continue;
        late = i;
        late_place = place(i);
      }
      if (!await_long(late_place, peer(late), kTransfer, false)) break;
    }
    for (Packet& packet : packets) packet = {};
  }

  /// A barrier. Returns whether the way goes ahead. It must precede `Exit::count`: a load that is still on
  /// its way by then may return the next call's epoch. No epoch is negative; the comparison only makes
  /// each warp wait for its own.
  [[nodiscard]] TF_DEVICE bool agree(bool objects) const {
    return __syncthreads_or(objects | failed | (static_cast<int64_t>(last_epoch_) < 0)) == 0;
  }

  /// Follows an `agree` that returned false. If that was for a failure, ends the call and returns true.
  [[nodiscard]] TF_DEVICE bool end_if_failed() const { return end_failed_call(call, epoch(), failed); }

  /// After a layer's weights have passed through L2, the first poll of a flag would go to memory.
  TF_DEVICE void prefetch_flags() const { ptx::prefetch_line(done_flag(args.base, lane_rank(), block())); }

  /// After a barrier, a warp tells all ranks that its block has come as far as `progress`, and waits until
  /// their blocks of the same number have. The end of the grid then stands for all blocks. A rank may have
  /// more blocks than this one, as the block's state says.
  TF_DEVICE void swap_flags(uint32_t progress, Phase phase) {
    const Flags awaited = flags_of(progress, block());
    uint64_t* theirs = ptx::settled(done_flag(base(), args.rank, block()));
    Machine::release_fence();
    ptx::store_flag_if(awaited.end != 0, theirs, awaited.wanted);
    await_flags(awaited, blocks(), phase);
  }

  /// The warps of a block together wait for all blocks of all ranks. A barrier must follow.
  TF_DEVICE void await_all_flags(Phase phase) { await_flags(flags_of(0, warp()), kWarps, phase); }

  /// After the block's reads, a warp makes sure that no rank has left the call and reused its memory.
  TF_DEVICE void check_peers_stayed() {
    const GaveUpFlags flags = GaveUpFlags::of(call, lane_rank());
    const uint32_t posted = ptx::load_packet(&message(args.base, lane_rank())->header).tag;
    if (TF_RARELY(has_bit(linked(), lane()) &&
                  (posted != tag() || (flags.any() != 0 && flags.leave(epoch()))))) {
      report_leaving<Machine>(call, epoch(), lane());
      failed = true;
    }
  }

 private:
  /// What a lane awaits from the blocks of its rank, from `next` up to `end`. It is worked out before the
  /// fence, which everything after it must wait for.
  struct Flags {
    const uint64_t* place;
    uint64_t wanted;
    uint32_t next;
    uint32_t end;
  };

  [[nodiscard]] TF_DEVICE Flags flags_of(uint32_t progress, uint32_t first_block) const {
    return {ptx::settled(done_flag(args.base, lane(), first_block)), ptx::settled(stamp(epoch(), progress)),
            first_block, ptx::settled(has_bit(linked(), lane()) ? state().blocks[lane()] : 0)};
  }

  TF_DEVICE void await_flags(Flags flags, uint32_t stride, Phase phase) {
    TF_ROLLED
    for (; flags.next < flags.end; flags.next += stride, flags.place += stride * args.ranks) {
      int tries = Machine::kSpins;
      TF_ROLLED
      while (!reached(ptx::load_flag(flags.place), flags.wanted) && --tries != 0) {
      }
      if (TF_RARELY(tries == 0))
        failed = failed || !flag_came(call, flags.place, flags.wanted, lane(), phase);
    }
    __syncwarp();
    ptx::fence_acquire_sys();
  }

  /// Of what only the device knows.
  [[nodiscard]] TF_DEVICE uint32_t digest(uint32_t ranks) const {
    return args.fingerprint_hash[1] ^ error_hash_ ^ ranks * 0x9E3779B1U;
  }

  /// Returns whether a peer has left this call. Flags are never cleared, so most are of earlier ones.
  TF_DEVICE_COLD static bool settle(const Call& call, uint64_t epoch, uint32_t ranks, bool owes_release) {
    const bool left = has_bit(ranks, lane()) && GaveUpFlags::of(call, lane()).leave(epoch);
    if (__any_sync(kAllLanes, owes_release)) Machine::release_fence();
    return __any_sync(kAllLanes, left);
  }

  TF_DEVICE_COLD static void time_waits(const Call& call, uint64_t epoch, uint32_t ranks) {
    if (has_bit(ranks, lane())) {
      const int64_t start = Machine::cycles();
      packet_came(call, &message_of(call, call.base, epoch, lane())->header, epoch, lane(), kHandshake, true);
      Machine::accumulate(call.wait_cycles + lane(), Machine::cycles() - start);
    }
    __syncwarp();
  }

  /// The slow part of a wait, which ends at the deadline. Returns whether the packet came.
  TF_DEVICE bool await_long(const Packet* place, uint32_t peer, Phase phase, bool counted) {
    failed = failed || !packet_came(call, place, epoch(), peer, phase, counted);
    return !failed;
  }

  TF_DEVICE_COLD static bool packet_came(const Call& call, const Packet* place, uint64_t epoch, int peer,
                                         Phase phase, bool counted) {
    Wait wait = Wait::for_packet(place, epoch, peer, phase);
    wait.counted = counted;
    return wait_long<Machine>(call, wait) == Waited::kReached;
  }

  TF_DEVICE_COLD static bool flag_came(const Call& call, const uint64_t* flag, uint64_t wanted, int peer,
                                       Phase phase) {
    return wait_long<Machine>(call, {flag, wanted, peer, phase, false, 0}) == Waited::kReached;
  }

  TF_DEVICE_COLD static bool end_failed_call(const Call& call, uint64_t epoch, bool failed) {
    if (__syncthreads_or(failed) == 0) return false;
    Exit exit(call);
    exit.count(true);
    exit.finish(epoch, true);
    return true;
  }

  template <class T>
  [[nodiscard]] TF_DEVICE T* in_packets(std::byte* owner, uint32_t slot, uint32_t index) const {
    return at<T>(owner, args.packets + (slot + index * uint32_t{sizeof(T)}));
  }

  [[nodiscard]] TF_DEVICE uint64_t* done_flag(std::byte* owner, uint32_t from, uint32_t of_block) const {
    return at<uint64_t>(owner, call.region.done) + (of_block * args.ranks + from);
  }

  uint64_t last_epoch_;
  uint32_t unreceived_;  // 0 or 1.
  uint32_t error_hash_;
  uint32_t masked_;
  uint64_t base_;
};

}  // namespace tokenferry::low_latency
