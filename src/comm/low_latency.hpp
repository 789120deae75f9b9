// What the kernels of algorithms/low_latency need of a call. An instruction on their path takes about 3 ns
// and a first read of 64 bytes of arguments 40, so the host works it all out, in 32 bits and in few lines.
#pragma once

#include "comm/formats/sum_order.hpp"
#include "comm/packets.hpp"
#include "comm/scratch.hpp"

namespace tokenferry::protocol {

inline constexpr uint32_t kLowLatencyThreads = 512;

/// Rows are counted in vectors of 16 bytes. A warp moves a chunk of a row at a time: three vectors a lane,
/// which make four packets.
inline constexpr uint32_t kChunkVectors = 3 * 32;
/// A lane has one word of a chunk's scales, which in NVFP4 is enough for two vectors.
inline constexpr uint32_t kNvfp4ChunkVectors = 2 * 32;
inline constexpr uint32_t kChunkPackets = 4 * 32;
/// In a combine, a warp sends this many chunks at a time.
inline constexpr uint32_t kChunksInFlight = 3;
/// In a dispatch, a lane adds a packet with a word of scales.
inline constexpr uint32_t kDispatchChunkPackets = kChunkPackets + 32;
/// The least that crosses a link is a sector of 32 bytes.
inline constexpr uint32_t kSectorWords = 8;
/// In a split combine, a warp copies a part of a row at a time.
inline constexpr uint32_t kPartVectors = 8 * 32;
/// In a call that is not split, a lane stands for each rank.
inline constexpr int kMaxWholeRanks = 32;
/// Of all ranks together, in a dispatch by packets.
inline constexpr uint32_t kMaxPacketTokens = 64;
/// The most received rows that a combine can push.
inline constexpr uint32_t kMaxReturns = 4096;

struct Route;

/// What a rank's header says that it can do. A call takes the first way that all ranks offer.
enum Offer : std::uint8_t {
  kSendsPackets = 1,
  kReachable = 2,  // Peers can write its outputs, or read its inputs, in place.
  kPushes = 4,     // A combine can copy its rows to the tokens' ranks.
};

/// The last word of a header.
struct Offers {
  static constexpr unsigned kBlocksShift = 8;
  static constexpr unsigned kTokensShift = 20;
  uint32_t bits;

  /// A rank without tokens posts the choices of one, which are empty.
  static Offers of(uint32_t offers, uint32_t blocks, uint32_t tokens) {
    return {offers | blocks << kBlocksShift | greater(tokens, 1U) << kTokensShift};
  }
  [[nodiscard]] TF_SHARED bool has(Offer offer) const { return (bits & offer) != 0; }
  [[nodiscard]] Offer first() const {
    return has(kSendsPackets) ? kSendsPackets : has(kReachable) ? kReachable : kPushes;
  }
  [[nodiscard]] TF_SHARED uint32_t blocks() const { return bits >> kBlocksShift & 0xFFFU; }
  [[nodiscard]] TF_SHARED uint32_t tokens() const { return bits >> kTokensShift; }
};

/// The rows that one rank sent to one expert, or in the by-token layout to this rank.
struct alignas(16) Segment {
  uint32_t first;  // The rows of the segments before it.
  uint32_t row;
  uint32_t cell;  // Where the first goes back to. A rank's cells are its choices, sorted as these rows are.
  uint32_t rows;
};

/// Word offsets of what a low-latency dispatch adds to its plan, for the way back.
struct ReturnLayout {
  int32_t segments;  // Segment [R][L or 1]
  int32_t cells;  // [E or R]: the first cell of this rank's choices of each expert, or tokens to each rank.
  int32_t end;

  static ReturnLayout of(int begin, int ranks, int experts, int local_experts) {
    const int cells = begin + 4 * ranks * greater(local_experts, 1);
    return {begin, cells, cells + round_up(greater(experts, ranks), 4)};
  }
};

/// A size that kernels divide by in one multiplication, which is exact while index times size is below 2^31.
struct alignas(8) Extent {
  uint32_t size;
  uint32_t inverse;

  static Extent of(uint32_t size) { return {size, size == 0 ? 0 : (0x7FFFFFFFU + size) / size}; }
  [[nodiscard]] TF_SHARED uint32_t quotient(uint32_t index) const {
    return static_cast<uint32_t>(uint64_t{2 * index} * inverse >> 32U);
  }
  [[nodiscard]] TF_SHARED uint32_t remainder(uint32_t index) const { return index - quotient(index) * size; }
};

/// A Matrix whose steps fit 32 bits, as do the offsets of its elements.
struct alignas(16) NearMatrix {
  std::byte* data;
  uint32_t row_step;
  uint32_t step;

  static NearMatrix of(const Matrix& matrix) {
    return {matrix.data, static_cast<uint32_t>(matrix.row_step), static_cast<uint32_t>(matrix.step)};
  }
  [[nodiscard]] TF_SHARED std::byte* row(uint32_t index) const { return data + uint64_t{index} * row_step; }
  template <class T>
  [[nodiscard]] TF_SHARED const T& get(uint32_t index, uint32_t column) const {
    return *at<T>(data, index * row_step + column * step);
  }
};

/// Members that end in `_at` are byte offsets in a block's shared memory.
struct LowLatencyDispatch {
  NearMatrix ids;
  NearMatrix scales;
  uint32_t wide_ids;
  // Two to the power of a fan shift warps share the ranks that a chunk goes to; each is a task.
  uint32_t row_tasks;
  uint32_t fan_shift;
  uint32_t packet_tasks;
  uint32_t packet_fan_shift;
  uint32_t scale_words;
  uint32_t chunk_scales;  // The words of scales that travel with one chunk.
  uint32_t source_shift;  // With packets, each rank has two to the power of this many token numbers.
  uint32_t token_room;    // The Target's token limit, as far as packets can reach it.
  uint32_t layout_limit;  // Its limit in the layout of the call.
  uint32_t checks_layout;
  uint32_t bins;  // One per expert, then one per rank, padded to whole packets.
  uint32_t bitmap_words;
  Extent body_packets;
  Extent ranks;
  Extent chunk_pairs;
  // The first `extra_experts` ranks hold one expert more than the others.
  Extent early_experts;
  Extent late_experts;
  uint32_t extra_experts;
  uint32_t choices_at;
  uint32_t bodies_at;
  /// If not 0, senders write this rank's scales row by row to its staging area, this many bytes apart.
  uint32_t landing_step;
  Extent landing_sectors;
};

/// Members that end in `_at` are word offsets in the plan.
struct LowLatencyCombine {
  NearMatrix out;
  NearMatrix active;  // The last word of each id.
  const Route* routes;
  uint32_t id_at;
  uint32_t most_tokens_at;
  uint32_t rows_at;
  uint32_t bases_at;  // Of experts or of ranks.
  uint32_t limits_at;
  SumOrder order;
  std::uint8_t biases;
  std::uint8_t may_lack_rows;
  uint32_t id_words;  // Of each entry of `active`, if it must match the plan.
  Extent spans;       // A warp sums one at a time.
  Extent quarter_chunks;
  Extent chunk_sets;  // A warp sends one as packets at a time.
  uint32_t span_vectors;
  uint32_t given_rows;
  uint32_t most_packet_rows;
  /// Of the rows that it reads in place, a block sums this many tokens alone. All blocks share the others.
  uint32_t own_tokens;
  // The plan knows the most tokens of any rank. Up to these, every rank has room for its rows.
  uint32_t most_packet_tokens;
  uint32_t most_pushed_tokens;
  uint32_t mailbox_tokens;
  uint32_t cell_bytes;
  uint32_t slice_vectors;  // The part of every row that one block pushes and sums.
  uint32_t stages;
  Extent stage_vectors;  // The part of a slice that it pushes at a time.
  Extent parts;
  Extent local_experts;
};

struct alignas(64) LowLatency {
  std::byte* base;
  const uint64_t* bases;
  const uint32_t* mask;
  int64_t packets;
  uint32_t message_slot_bytes;
  uint32_t row_slot_bytes;
  uint32_t rank;
  uint32_t ranks;
  uint32_t tokens;
  uint32_t top_k;
  Offers offers;
  std::uint8_t by_expert;
  std::uint8_t follows_balancing;
  std::uint8_t has_extras;  // Statistics, or unused rows to fill.
  NearMatrix x;
  NearMatrix weights;
  Extent chunks;
  uint32_t vectors;
  std::uint16_t chunk_vectors;
  std::uint16_t streams;  // The rows do not fit in L2, so they should leave it before all else.
  uint32_t experts;
  uint32_t expert_stride;
  uint32_t first_expert;
  uint32_t local_experts;
  int32_t* plan;
  ReturnLayout returns;
  uint32_t column_shift;  // A token has two to the power of this many columns, of which the last are empty.
  uint32_t fingerprint_hash[2];
  uint32_t times_waits;
  uint32_t shared_bytes;  // 0 if the call takes the throughput algorithm.
  union {
    LowLatencyDispatch dispatch;
    LowLatencyCombine combine;
  };
};

/// Where the rows of one rank lie for a combine's sums.
struct alignas(16) TermSource {
  const std::byte* first;
  uint32_t step;
};

struct alignas(16) ListedTerm {
  static constexpr uint32_t kAbsent = kMaxLowLatencyRanks;  // The rank of those after a token's last.

  uint32_t index;  // Of its row, in the source of its rank.
  uint32_t rank;
  float weight;
  uint32_t ends_group;

  [[nodiscard]] TF_SHARED bool present() const { return rank != kAbsent; }
};

struct alignas(8) ReturnedRow {
  uint32_t row;
  uint32_t origin;  // Its cell, then 8 bits of its rank.
};

struct alignas(8) Limits {
  uint32_t tokens;
  uint32_t rows;
};

/// What the warps of a block tell each other. In shared memory it follows what the throughput algorithm keeps
/// there, and the arrays whose size varies follow it.
struct BlockState {
  static constexpr uint32_t kOffset =
      kMaxLowLatencyRanks * 8 + kScratchHeaders * sizeof(Header) + kScratchTableWords * 4;

  uint32_t max_tokens;
  uint32_t blocks[kMaxWholeRanks];
  Limits limits[kMaxWholeRanks];
  std::byte* destinations[kMaxLowLatencyRanks];  // Where a combine copies rows to, or null.
  TermSource sources[kMaxLowLatencyRanks + 1];
  union {
    uint32_t first_rows[kMaxLowLatencyExperts];  // Dispatch: of each expert's group.
    ReturnedRow returned[kMaxReturns];           // Combine: the rows to push.
  };
};

}  // namespace tokenferry::protocol
