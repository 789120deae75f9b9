// All that a call on the decode path needs beside its arguments. The host works it out, since on a GPU a
// hundred instructions before the first store are a third of a microsecond.
#pragma once

#include "wire/inbox.hpp"
#include "wire/record.hpp"
#include "wire/scratch.hpp"

namespace tokenferry::protocol {

/// How one rank's rows leave it. Each rank chooses alone, and says so in its header.
enum DecodeWay : std::uint8_t {
  kTagged,  // As units, to the receiver's inbox, without waiting for anyone.
  kDirect,  // After the headers: a dispatch writes the final rows, and a combine's are read in place.
  kCopied,  // Behind flags: to a dispatch's own mailbox, or to the mailbox or staging ring of a token's rank.
};

/// How an item, a token or a row, is shared among warps: a task per piece, then one per chore.
struct Split {
  int32_t piece_bytes;
  int32_t pieces;
  int32_t tasks;  // Where it equals `pieces`, the first piece does the chores too.
  Divisor by_tasks;

  static Split of(int row_bytes, int piece_bytes, int chores) {
    const int pieces = ceil_div(row_bytes, piece_bytes);
    return {piece_bytes, pieces, pieces + chores, Divisor::of(pieces + chores)};
  }
};

struct Task {
  int item;
  int position;
  Piece piece;  // Empty for a chore.

  TF_SHARED static Task of(const Split& split, int index, int row_bytes) {
    const int item = split.by_tasks.divide(index);
    const int position = index - item * split.tasks;
    const int begin = lesser(position * split.piece_bytes, row_bytes);
    const bool leads = position == (split.tasks == split.pieces ? 0 : split.pieces);
    return {item, position, {begin, lesser(begin + split.piece_bytes, row_bytes), leads}};
  }

  [[nodiscard]] TF_SHARED bool moves() const { return piece.begin != piece.end; }
};

/// The rows that one rank sent to one expert, or in the by-token layout to this rank.
struct alignas(16) Segment {
  int32_t first;  // The rows of the segments before it, dropped ones included.
  int32_t row;
  int32_t cell;  // Where the first goes back to. A rank's cells are its choices, sorted as these rows are.
  std::uint16_t rank;
  std::uint16_t kept;
};

/// Word offsets of what a dispatch on the decode path adds to its plan, for the way back.
struct ReturnLayout {
  int32_t segments;  // Segment [R][L or 1], and one more for the end.
  int32_t cells;  // [E or R]: the first cell of this rank's choices of each expert, or tokens to each rank.
  int32_t bases;  // The same for their first row.
  int32_t row_limits;  // [R]
  int32_t end;

  static ReturnLayout of(int begin, int ranks, int experts, int local_experts) {
    const int cells = begin + 4 * (ranks * greater(local_experts, 1) + 1);
    const int bases = cells + round_up(greater(experts, ranks), 4);
    const int row_limits = bases + (bases - cells);
    return {begin, cells, bases, row_limits, row_limits + round_up(ranks, 4)};
  }
};

/// Byte offsets in a block's scratch, which starts with a pointer per rank.
struct DecodeScratch {
  int32_t shared;    // DecodeShared
  int32_t message;   // This rank's own, without tags.
  int32_t bitmaps;   // [E + R][bitmap_words]: the tokens that chose each expert and each rank.
  int32_t messages;  // [R], of `message_bytes` each.
  int32_t choices;   // [T][K]
  int32_t tables;    // Dispatch: the first row of each expert's group. Combine: the plan's ReturnLayout.
  int32_t work;
};

struct DecodeShared {
  uint64_t epoch;
  /// A bit for each way that some rank takes, and from kSeenFlags on, each flag that some rank has.
  uint32_t seen;
};
inline constexpr uint32_t kSeenFlags = 8;
inline constexpr uint32_t kUnreachable = kStaged << kSeenFlags;
inline constexpr uint32_t kAnySources = kWantsSources << kSeenFlags;

/// The least that a warp needs beside its token's routes: room for the widest cast.
inline constexpr int kLeastDecodeBuffer = 2048;

struct Decode {
  int32_t offered;

  int32_t message_units;
  Divisor by_message_units;
  Divisor by_blocks;
  int32_t message_bytes;
  int32_t row_chunks;
  int32_t rows_at;       // In a slot of the inbox.
  int32_t tagged_bytes;  // Of a dispatch's record or a combine's cell.
  Split send;
  Split receive;
  DecodeScratch scratch;
  ReturnLayout returns;

  // Dispatch. Each source has a channel of records: a unit per column, then if it is kTagged a unit per scale
  // and, after `head_chunks`, the row. Such a rank's tasks are chunks.

  int32_t bitmap_words;
  int32_t channel_bytes;
  int32_t scale_units;
  int32_t head_chunks;

  // Combine. The plan knows the most tokens of any rank, and up to these that decides the way.
  int32_t most_tokens;
  int32_t tagged_tokens;
  int32_t segments;
  int32_t cell_bytes;  // For kCopied.
  int32_t cell_room;
  int32_t aligned_sums;  // The output and the biases lie at multiples of 16 bytes.
  Split send_copied;
  Split receive_tagged;

  /// A device with less takes the general path.
  [[nodiscard]] int scratch_bytes(int top_k, int warps) const {
    return scratch.work + warps * (token_scratch_bytes(top_k) + kLeastDecodeBuffer);
  }
};

}  // namespace tokenferry::protocol
