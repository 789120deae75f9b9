// Where things lie in the fixed part of a rank's memory, which its peers map.
#pragma once

#include "comm/header.hpp"
#include "tokenferry/plan.hpp"

namespace tokenferry::protocol {

/// A rank sends call n only once it has completed call n - 2, and so once every peer has begun that one and
/// completed call n - 4. Four slots are therefore free without asking.
inline constexpr int kCallSlots = 4;
/// One round is being opened, one served and one closed.
inline constexpr int kStagingSlots = 3;
/// More than any GPU has SMs; a call runs one block on each.
inline constexpr int kMaxBlocks = 256;
/// Each planner block adds up the counts of those before it, so more would cost more than they save.
inline constexpr int kMaxPlannerBlocks = 32;

enum Counter : std::uint8_t {
  kPlanners,
  kAnnouncers,
  kFillers,
  kExits,
  kPosts,
  kServes = kPosts + 4,
  kOpenTickets = kServes + 4,
  kServeTickets = kOpenTickets + 4,
  kCloseTickets = kServeTickets + 4,
  kCounters = kCloseTickets + 4
};

/// A rank is masked if its word of the mask is not 0. The bits say why; see comm/masks.hpp.
enum MaskBit : std::uint8_t {
  kMaskedByProgram = 1,
  kMaskedLate = 2,
  kMaskedForGood = 4,  // Evicted, or never there. With kMaskedLate, it still counts for a quorum.
  kSuspected = 8,      // Within a handshake.
  kToldOnce = 16,
  kToldTwice = 32,
  kNodesUntold = 64,
};

/// The start of a rank's region. All zero is the fresh state, here and in everything up to `state_bytes`.
struct Control {  // NOLINT(clang-analyzer-optin.performance.Padding): polled words get their own line.
  uint64_t epoch;
  uint64_t split_epoch[2];
  uint64_t begun;               // The latest call that began on the low-latency algorithm.
  uint32_t stale_packets_from;  // A tag. The four calls from it on avoid that algorithm.
  uint32_t unreceived;          // The call of `epoch` is split, and its second half has yet to run.
  // See comm/error_history.hpp.
  uint32_t error_hash;
  uint32_t split_error_hash[2];
  uint32_t raised_hash;           // The error hash without the failures that have yet to be raised.
  uint64_t raised_before;         // The epoch before which one was last raised.
  alignas(128) uint64_t planned;  // Flag: every planner block has counted its tokens.
  uint64_t decided;               // Flag: block 0 has masked the late ranks.
  uint32_t failed;                // The `failure_mark` of a call that has reported its failure.
  uint32_t has_suspects;          // A wait here or at a peer has found a rank late.
  uint32_t doorbell;
  uint32_t sleepers;
  alignas(128) uint32_t counters[kCounters];
  uint64_t bad_choice;
  uint32_t gathering;         // The handshake of the latest all-gather succeeded.
  uint32_t moving;            // The same for the latest move of experts.
  uint32_t evicted;           // The group has gone on without this rank, whose replays must fail.
  uint64_t masks_changed_in;  // The latest call that learnt of a late rank.
  // On the CPU:
  uint32_t sending;         // This rank is writing to its peers' mailboxes.
  uint32_t stopped_sender;  // 1 + a masked rank that has stopped while it did.
};

/// What `Stats` reports of dispatches and combines.
struct CallTotals {
  int64_t calls;
  int64_t bytes;
  int64_t tokens[2];  // Of calls that this rank did not stage, and of those that it did.
  int64_t failures;
};

/// Byte offsets in a rank's region. The same on all ranks.
struct Region {
  int64_t mask;     // int32 [ranks]
  int64_t late;     // uint32 [ranks]: a rank of this node has masked it for being late.
  int64_t arrived;  // Flags [kCallSlots][ranks]
  int64_t filled;   // Flags [kCallSlots][ranks]
  int64_t gave_up;  // Flags [kCallSlots][ranks]
  int64_t posted;   // Flags [ranks]
  int64_t served;   // Flags [ranks]
  int64_t done;     // Flags [kMaxBlocks][ranks]
  int64_t headers;  // Header [kCallSlots][ranks]
  int64_t counts;   // int32 [kCallSlots][ranks][experts + ranks]
  int64_t counts_slot_bytes;
  int64_t mailbox;  // [kCallSlots]
  int64_t mailbox_slot_bytes;
  int64_t packets;  // See comm/packets.hpp.
  int64_t packet_bytes;
  int64_t state_bytes;
  int64_t stats;     // int64: nanoseconds of waiting [ranks], then rows [kMaxExperts].
  int64_t dropped;   // int64: choices.
  int64_t calls;     // CallTotals
  int64_t bases;     // Pointers [ranks]
  int64_t totals;    // int32 [kMaxPlannerBlocks][experts + ranks]
  int64_t snapshot;  // Header [ranks]
  int64_t staging;   // [kWindowSlots]
  int64_t staging_slot_bytes;
  int64_t bounce;  // A copy of a small combine input, which peers read in place.
  int64_t bounce_bytes;
  int64_t bytes;

  static Region of(int64_t ranks, int64_t mailbox_bytes, int64_t staging_bytes) {
    int64_t end = sizeof(Control);
    const auto take = [&end](int64_t bytes) {
      const int64_t begin = round_up<int64_t>(end, 256);
      end = begin + bytes;
      return begin;
    };
    const int64_t counter_bytes = round_up<int64_t>(kMaxExperts + ranks, 4) * 4;
    const int64_t header_bytes = ranks * int64_t{sizeof(Header)};
    Region region{};
    region.counts_slot_bytes = ranks * counter_bytes;
    region.mailbox_slot_bytes = mailbox_bytes / kCallSlots / 128 * 128;
    region.staging_slot_bytes = staging_bytes / kStagingSlots / 128 * 128;
    // Small calls get a sixth of the staging area's size, and packets a third of that.
    region.packet_bytes = region.staging_slot_bytes / 6 / 2048 * 2048;
    region.bounce_bytes = region.staging_slot_bytes / 2 - region.packet_bytes;
    region.mask = take(ranks * 4);
    region.late = take(ranks * 4);
    region.arrived = take(ranks * 8 * kCallSlots);
    region.filled = take(ranks * 8 * kCallSlots);
    region.gave_up = take(ranks * 8 * kCallSlots);
    region.posted = take(ranks * 8);
    region.served = take(ranks * 8);
    region.done = take(ranks * 8 * kMaxBlocks);
    region.headers = take(header_bytes * kCallSlots);
    region.counts = take(region.counts_slot_bytes * kCallSlots);
    region.mailbox = take(region.mailbox_slot_bytes * kCallSlots);
    region.packets = take(region.packet_bytes);
    region.state_bytes = take(0);
    region.stats = take((ranks + kMaxExperts) * 8);
    region.dropped = take(8);
    region.calls = take(sizeof(CallTotals));
    region.bases = take(ranks * 8);
    region.totals = take(counter_bytes * kMaxPlannerBlocks);
    region.snapshot = take(header_bytes);
    region.staging = take(region.staging_slot_bytes * kStagingSlots);
    region.bounce = take(region.bounce_bytes);
    region.bytes = take(0);
    return region;
  }
};

}  // namespace tokenferry::protocol
