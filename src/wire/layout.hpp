// Where things lie: in a rank's shared region, in a plan, and in a token's record in a staging ring or
// mailbox.
#pragma once

#include "tokenferry/plan.hpp"
#include "wire/header.hpp"

namespace tokenferry::protocol {

/// Two calls may be in flight, and a peer may be two calls ahead of the older one.
inline constexpr int kCallSlots = 4;
/// One round is being opened, one served and one closed.
inline constexpr int kStagingSlots = 3;
inline constexpr int kMaxBlocks = 256;
inline constexpr int kMaxPlannerBlocks = 32;
inline constexpr int kChoicesPerPlanner = 2048;
/// Rows are split at multiples of this many bytes: a vector per lane, and four cast groups.
inline constexpr int kGranule = 512;
/// Beyond this many ranks, their headers are kept in the region instead of a block's scratch.
inline constexpr int kScratchHeaders = 64;
/// A plan's tables are copied to a block's scratch if they have at most this many words.
inline constexpr int kScratchTableWords = 2048;
/// A block needs room for those, and for two rows of counters.
inline constexpr int kLeastScratchBytes = 96 << 10;
/// A row index that no limit admits.
inline constexpr int kNoRow = kMaxRows + 1;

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

/// The start of a rank's region. All zero is the fresh state, here and in everything up to `state_bytes`.
struct Control {  // NOLINT(clang-analyzer-optin.performance.Padding): polled words get their own line.
  uint64_t epoch;
  uint64_t split_epoch[2];
  alignas(128) uint64_t planned;  // Flag: every planner block has counted its tokens.
  uint64_t decided;               // Flag: block 0 has masked the late ranks.
  uint32_t failed;
  uint32_t doorbell;
  uint32_t sleepers;
  alignas(128) uint32_t counters[kCounters];
  uint64_t bad_choice;
  uint32_t gathering;  // The handshake of the latest all-gather succeeded.
};

/// Byte offsets in a rank's region. The same on all ranks.
struct Region {
  int64_t mask;     // int32 [ranks]
  int64_t arrived;  // Flags [kCallSlots][ranks]
  int64_t filled;   // Flags [kCallSlots][ranks]
  int64_t gave_up;  // Flags [kCallSlots][ranks]
  int64_t posted;   // Flags [ranks]
  int64_t served;   // Flags [ranks]
  int64_t done;     // Flags [ranks][kMaxBlocks]
  int64_t headers;  // Header [kCallSlots][ranks]
  int64_t counts;   // int32 [kCallSlots][ranks][experts + ranks]
  int64_t counts_slot_bytes;
  int64_t mailbox;  // [kCallSlots]
  int64_t mailbox_slot_bytes;
  int64_t state_bytes;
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
    region.bounce_bytes = region.staging_slot_bytes / 2;
    region.mask = take(ranks * 4);
    region.arrived = take(ranks * 8 * kCallSlots);
    region.filled = take(ranks * 8 * kCallSlots);
    region.gave_up = take(ranks * 8 * kCallSlots);
    region.posted = take(ranks * 8);
    region.served = take(ranks * 8);
    region.done = take(ranks * 8 * kMaxBlocks);
    region.headers = take(header_bytes * kCallSlots);
    region.counts = take(region.counts_slot_bytes * kCallSlots);
    region.mailbox = take(region.mailbox_slot_bytes * kCallSlots);
    region.state_bytes = take(0);
    region.bases = take(ranks * 8);
    region.totals = take(counter_bytes * kMaxPlannerBlocks);
    region.snapshot = take(header_bytes);
    region.staging = take(region.staging_slot_bytes * kStagingSlots);
    region.bounce = take(region.bounce_bytes);
    region.bytes = take(0);
    return region;
  }
};

/// One choice of one token. Its row is a base from the plan's tables plus an ordinal from here.
struct alignas(16) Route {
  int32_t expert;  // Or -1.
  std::uint16_t rank;
  std::uint8_t lead;  // The token's first column on this rank.
  std::uint8_t twin;  // The column whose by-expert row this one uses: itself, unless rows are shared.
  int32_t token_ordinal;
  int32_t expert_ordinal;
};

/// Word offsets in a plan's storage. Its size does not depend on the rows received.
struct PlanLayout {
  int32_t id;  // The epoch that made the plan, or 0 if that call failed.
  int32_t overflow;
  int32_t padded_counts;   // int64 [L]
  int32_t source_ranges;   // int64 [L][R]: first row within the expert << 32 | rows.
  int32_t expert_counts;   // [L]
  int32_t expert_ends;     // [L]
  int32_t expert_offsets;  // [L + 1]
  int32_t packed_offsets;  // [L + 1]: as if there were no padding.
  int32_t rank_offsets;    // [R + 1]
  int32_t token_bases;     // [R]: this rank's first by-token row on each rank.
  int32_t expert_bases;    // [E]: this rank's first row in each expert's group.
  int32_t routes;          // Route [T][K]

  static PlanLayout of(int ranks, int experts, int local_experts) {
    int end = 0;
    const auto take = [&end](int words) {
      const int begin = end;
      end = round_up(end + words, 4);
      return begin;
    };
    return {take(1),
            take(1),
            take(2 * local_experts),
            take(2 * local_experts * ranks),
            take(local_experts),
            take(local_experts),
            take(local_experts + 1),
            take(local_experts + 1),
            take(ranks + 1),
            take(ranks),
            take(experts),
            take(0)};
  }

  [[nodiscard]] int64_t words(int64_t tokens, int64_t top_k) const { return routes + tokens * top_k * 4; }
};

/// Byte offsets in a token's record, which starts with its routes. Dispatch has one cell, for the token's
/// row; combine has one per column or, where that is enough and takes less room, one per rank.
struct Record {
  int32_t weights;
  int32_t aux_weights;
  int32_t extras;  // Scales in dispatch; cells of values in combine.
  int32_t cells;
};

/// Whether combine's records have a cell per rank. Rows `in_staging` are summed first where that is allowed.
TF_SHARED bool cell_per_rank(const Fingerprint& agreed, int ranks, bool in_staging) {
  return ranks < agreed.top_k && (agreed.by_expert == 0 || (in_staging && agreed.partial_sums != 0));
}

/// How a call is cut into rounds whose records fit a staging slot.
struct Cut {
  int32_t tokens;       // Per rank and round.
  int32_t slice_bytes;  // Of a row.
  int32_t slices;
  int32_t cell_bytes;
  int64_t record_bytes;
};

/// Bytes of a warp's scratch that hold a token's columns; see token_routes.hpp.
TF_SHARED int token_scratch_bytes(int top_k) { return round_up(64 * (top_k + 2) + 64, 128); }

/// Byte offsets in a block's scratch, which starts with a pointer per rank. A part that would be too large
/// takes no room.
struct Scratch {
  int headers;
  int tables;
  int work;

  TF_SHARED static Scratch of(int ranks, int table_words) {
    const int headers = round_up(ranks * 8, 16);
    const int tables = headers + (ranks <= kScratchHeaders ? ranks * static_cast<int>(sizeof(Header)) : 0);
    return {headers, tables,
            round_up(tables + (table_words <= kScratchTableWords ? table_words * 4 : 0), 128)};
  }
};

}  // namespace tokenferry::protocol
