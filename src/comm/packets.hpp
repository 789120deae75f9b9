// The packet buffer, to which peers push the small messages of the low-latency algorithm.
//
// A packet is written and read whole, and ends with the tag of its call. So its reader needs no fence and no
// flag, any payload bits may travel, and nothing is cleared between calls.
#pragma once

#include "comm/region.hpp"

namespace tokenferry::protocol {

struct alignas(16) Packet {
  uint32_t word[3];
  uint32_t tag;
};

TF_SHARED uint32_t tag_of(uint64_t epoch) { return static_cast<uint32_t>(epoch) + kCallSlots; }

/// Tags repeat after 2^32 calls. Before that, four calls take the throughput algorithm and zero their
/// slots, so an old packet cannot pass for a new one.
TF_SHARED bool wipes_packets(uint64_t epoch) { return tag_of(epoch) < kCallSlots; }

/// The limits of the low-latency algorithm. The ranks are those of the largest NVLink domain, and each column
/// has a lane.
inline constexpr int kMaxLowLatencyRanks = 72;
inline constexpr int kMaxLowLatencyExperts = 1024;
inline constexpr int kMaxLowLatencyTopK = 32;
inline constexpr int kMaxLowLatencyTokens = 256;

inline constexpr int kTargetPackets = ceil_div<int>(sizeof(Target), sizeof(Packet::word));
inline constexpr int kCountsPerPacket = 6;  // Of 16 bits each.

/// What one rank tells another in one call. Its place does not depend on the call's arguments, so ranks that
/// disagree on those still find each other's headers.
struct Message {
  Packet header;  // All zero but the tag, from a rank that takes another algorithm.
  Packet ready;   // In a combine, after a release fence: peers may now use the rank's tensors.
  /// In a dispatch: the rank's Target, then a count for each expert and each rank.
  Packet body[round_up(
      kTargetPackets + ceil_div(kMaxLowLatencyExperts + kMaxLowLatencyRanks, kCountsPerPacket), 2)];
};

/// The buffer has `kCallSlots` slots of messages, and then the slots of rows. Those are fewer, so that they
/// take less of L2. Two are enough because a rank sends rows only if it has completed the call before: every
/// peer has then begun that one, and is done with the one before it.
inline constexpr int kPacketRowSlots = 2;

TF_SHARED int64_t message_slot_bytes(int ranks) {
  return round_up<int64_t>(ranks * int64_t{sizeof(Message)}, 512);
}

TF_SHARED int64_t message_slot(const Region& region, int ranks, uint64_t epoch) {
  return region.packets + static_cast<int64_t>(epoch % kCallSlots) * message_slot_bytes(ranks);
}

/// The bytes of a slot of rows; not positive if the group sends no packets.
TF_SHARED int64_t packet_room(const Region& region, int ranks) {
  if (ranks > kMaxLowLatencyRanks) return 0;
  return (region.packet_bytes - kCallSlots * message_slot_bytes(ranks)) / kPacketRowSlots;
}

TF_SHARED int64_t packet_row_slot(const Region& region, int ranks, uint64_t epoch) {
  return region.packets + kCallSlots * message_slot_bytes(ranks) +
         static_cast<int64_t>(epoch % kPacketRowSlots) * packet_room(region, ranks);
}

}  // namespace tokenferry::protocol
