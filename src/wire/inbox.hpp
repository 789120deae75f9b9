// The inbox of the decode path: memory into which peers push data that is its own flag.
//
// Everything in it is a Unit, which is written and read whole and ends with the tag of its call. A reader
// therefore needs no fence and no flag, any payload bits may travel, and nothing is cleared between calls.
#pragma once

#include "wire/region.hpp"

namespace tokenferry::protocol {

struct alignas(16) Unit {
  uint32_t word[3];
  uint32_t tag;
};

TF_SHARED uint32_t tag_of(uint64_t epoch) { return static_cast<uint32_t>(epoch) + kCallSlots; }

/// Tags repeat after 2^32 calls. Before that, one call in each slot takes the general path and wipes the
/// slot, so no unit outlives its tag, and a wiped unit has a tag that nobody waits for.
TF_SHARED bool wipes_inbox(uint64_t epoch) { return tag_of(epoch) < kCallSlots; }

/// Rows travel in chunks of one unit per lane of a warp. Unit u holds the words u, u + 32 and u + 64, so that
/// a warp reads and writes whole lines on both sides.
inline constexpr int kChunkUnits = 32;
inline constexpr int kChunkBytes = kChunkUnits * 12;
/// A row's last chunk overlaps the one before, so that all are whole.
TF_SHARED int chunk_begin(int chunk, int row_bytes) {
  return lesser(chunk * kChunkBytes, row_bytes - kChunkBytes);
}
/// The chunks that a warp keeps in flight, in 32 registers per lane.
inline constexpr int kChunksInFlight = 8;

/// The limits of the decode path. The ranks are those of the largest NVLink domain; the columns are one per
/// lane.
inline constexpr int kMaxDecodeRanks = 72;
inline constexpr int kMaxDecodeExperts = 1024;
inline constexpr int kMaxDecodeTopK = 32;
inline constexpr int kMaxDecodeTokens = 256;
/// Every block reads a flag of each of its peers' blocks, so more would cost more than they move.
inline constexpr int kMaxDecodeBlocks = 64;

inline constexpr int kHeaderUnits = ceil_div<int>(sizeof(Header), 12);
/// Counts have 16 bits.
inline constexpr int kCountsPerUnit = 6;

/// What one rank tells another in one call. A slot starts with one for each rank, and rows follow. These
/// places do not depend on the call, so ranks that disagree on it still find each other's headers.
struct Signals {
  /// The header, then in a dispatch a count per expert and per rank. A rank that takes the general path sends
  /// only a first unit, with no operation in it.
  Unit message[kHeaderUnits + ceil_div(kMaxDecodeExperts + kMaxDecodeRanks, kCountsPerUnit)];
  Unit written[kMaxDecodeBlocks];  // That block's untagged rows have arrived.
  Unit read[kMaxDecodeBlocks];     // That block is done with this rank's rows.
};

/// The bytes of a slot that are left for rows; negative if the group has no decode path.
TF_SHARED int64_t inbox_room(const Region& region, int ranks) {
  return ranks > kMaxDecodeRanks
             ? -1
             : region.inbox_slot_bytes - round_up<int64_t>(ranks * int64_t{sizeof(Signals)}, 512);
}

TF_SHARED int64_t inbox_slot(const Region& region, uint64_t epoch) {
  return region.inbox + static_cast<int64_t>(epoch % kCallSlots) * region.inbox_slot_bytes;
}

}  // namespace tokenferry::protocol
