// The sizes of what crosses the network, and how a call is cut into rounds that fit the fixed memory.
//
// A lane holds one source's records of one round, densely. A party is the ranks that one lane serves: a node
// in hybrid mode, else one rank. Lane 0 and party 0 are a rank's own tokens and its own node, in both modes.
#pragma once

#include "wire/net_context.hpp"

namespace tokenferry::protocol::net {

inline constexpr int kRecordAlignment = 16;

/// One column of a token, as combine asks for it.
struct alignas(16) Order {
  int32_t row;  // On `rank`, or -1 if this party has nothing to do for the column.
  std::uint16_t rank;
  std::uint16_t value;  // Its place in that row's values.
  int32_t cell;         // Where the answer goes. A record's cells are in the order of their sum.
  float weight;
};

/// Whether all rows of a token on one rank make one term.
TF_SHARED bool term_per_rank(const Shape& shape) { return shape.by_expert == 0 || shape.partial_sums != 0; }

/// The bytes of a record in a mailbox call. In combine it holds one row, after that row's values.
TF_SHARED int64_t mail_record_bytes(const Call& call) {
  const Shape& shape = call.header.shape;
  const int before =
      shape.operation == kCombine ? round_up(4 * shape.value_width, kRecordAlignment) : call.record.cells;
  return int64_t{sizeof(Label)} + before + round_up(call.row_bytes, kRecordAlignment);
}

struct Lanes {
  int tokens;  // Per rank and round; 0 if nothing fits.
  int slice_bytes;
  int slices;
  int width;         // Room for this many lanes, and parties, beside the own.
  int shared;        // Lanes that lie in the window.
  int shared_cells;  // Per record, there.
  int reply_cells;   // Per record, on the network.
  int value_bytes;   // A cell holds values, then a slice of a row.
  int cell_bytes;
  int request_bytes;
  int ledger_bytes;  // Per token.

  TF_SHARED static Lanes of(const Call& call, const Fabric& fabric, bool hybrid, int width) {
    const Shape& shape = call.header.shape;
    const bool combines = shape.operation == kCombine;
    Lanes lanes{};
    lanes.width = width;
    lanes.shared = hybrid ? 1 + width : 1;
    if (combines) {
      lanes.shared_cells = term_per_rank(shape) ? lesser(shape.top_k, fabric.largest_node) : shape.top_k;
      lanes.reply_cells = hybrid || term_per_rank(shape) ? 1 : shape.top_k;
      const int values = shape.sum_values != 0 || shape.value_width == 0 ? shape.value_width : shape.top_k;
      lanes.value_bytes = round_up(4 * values, kRecordAlignment);
      lanes.ledger_bytes = 4 * shape.top_k;
    }
    lanes.slice_bytes = call.row_bytes;
    while (true) {
      const int row_bytes = round_up(lanes.slice_bytes, kRecordAlignment);
      lanes.cell_bytes = combines ? lanes.value_bytes + row_bytes : 0;
      lanes.request_bytes = static_cast<int>(
          sizeof(Label) + (combines ? shape.top_k * sizeof(Order) : call.record.cells + row_bytes));
      if (lanes.token_bytes() <= call.region.window_slot_bytes || lanes.slice_bytes <= kGranule) break;
      lanes.slice_bytes = round_up(lanes.slice_bytes / 2, kGranule);
    }
    lanes.slices = ceil_div(call.row_bytes, lanes.slice_bytes);
    lanes.tokens = static_cast<int>(lesser(call.region.window_slot_bytes / lanes.token_bytes(),
                                           greater<int64_t>(1, fabric.round_bytes / call.row_bytes)));
    return lanes;
  }

  /// What each token of a round takes of a slot, of the window or of the boxes.
  [[nodiscard]] TF_SHARED int64_t token_bytes() const {
    return greater(
        shared * (request_bytes + int64_t{shared_cells} * cell_bytes) + cell_bytes + 2 * ledger_bytes,
        2 * width * (request_bytes + int64_t{reply_cells} * cell_bytes));
  }

  // Offsets in a slot of the window.
  [[nodiscard]] TF_SHARED int64_t requests(int lane) const { return int64_t{lane} * tokens * request_bytes; }
  [[nodiscard]] TF_SHARED int64_t cells(int lane) const {
    return requests(shared) + int64_t{lane} * tokens * shared_cells * cell_bytes;
  }
  [[nodiscard]] TF_SHARED int64_t own_replies() const { return cells(shared); }
  /// There are two, since some warps may open a round while others still close the last one of its slot.
  [[nodiscard]] TF_SHARED int64_t ledger(int round) const {
    return own_replies() + int64_t{tokens} * (cell_bytes + round / kWindowSlots % 2 * ledger_bytes);
  }

  // Offsets in a slot of the boxes. Parties and lanes count from 1.
  [[nodiscard]] TF_SHARED int64_t requests_out(int party) const { return requests(party - 1); }
  [[nodiscard]] TF_SHARED int64_t requests_in(int lane) const { return requests(width + lane - 1); }
  [[nodiscard]] TF_SHARED int64_t replies_out(int lane) const {
    return requests(2 * width) + int64_t{lane - 1} * tokens * reply_cells * cell_bytes;
  }
  [[nodiscard]] TF_SHARED int64_t replies_in(int party) const { return replies_out(width + party); }
};

}  // namespace tokenferry::protocol::net
