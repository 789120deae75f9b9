// The sizes of what crosses the network, and how a call is cut into rounds that fit the fixed memory.
//
// A channel holds one source's records of one round, densely. A destination is the ranks that one channel
// serves: a node in hybrid mode, else one rank. Channel 0 and destination 0 are a rank's own tokens and its
// own node, in both modes.
#pragma once

#include "wire/net_context.hpp"

namespace tokenferry::protocol::net {

inline constexpr int kRecordAlignment = 16;

/// One column of a token, as combine asks for it.
struct alignas(16) ColumnRequest {
  int32_t row;  // On `rank`, or -1 if this destination has nothing to do for the column.
  std::uint16_t rank;
  std::uint16_t value;  // Its place in that row's values.
  int32_t cell;         // Where the answer goes. A record's cells are in the order of their sum.
  float weight;
};

/// Whether all rows of a token on one rank make one term.
TF_SHARED bool term_per_rank(const Fingerprint& agreed) {
  return agreed.by_expert == 0 || agreed.partial_sums != 0;
}

/// The bytes of a record in a mailbox call. In combine it holds one row, after that row's values.
TF_SHARED int64_t mail_record_bytes(const Call& call) {
  const Fingerprint& agreed = call.header.fingerprint;
  const int before =
      agreed.operation == kCombine ? round_up(4 * agreed.value_width, kRecordAlignment) : call.record.cells;
  return int64_t{sizeof(Label)} + before + round_up(call.row_bytes, kRecordAlignment);
}

struct Channels {
  int tokens;  // Per rank and round; 0 if nothing fits.
  int slice_bytes;
  int slices;
  int width;         // Room for this many channels, and destinations, beside the own.
  int shared;        // Channels that lie in the staging ring.
  int shared_cells;  // Per record, there.
  int reply_cells;   // Per record, on the network.
  int value_bytes;   // A cell holds values, then a slice of a row.
  int cell_bytes;
  int request_bytes;
  int ledger_bytes;  // Per token.

  TF_SHARED static Channels of(const Call& call, const NetContext& context, bool hybrid, int width) {
    const Fingerprint& agreed = call.header.fingerprint;
    const bool combines = agreed.operation == kCombine;
    Channels channels{};
    channels.width = width;
    channels.shared = hybrid ? 1 + width : 1;
    if (combines) {
      channels.shared_cells =
          term_per_rank(agreed) ? lesser(agreed.top_k, context.largest_node) : agreed.top_k;
      channels.reply_cells = hybrid || term_per_rank(agreed) ? 1 : agreed.top_k;
      const int values =
          agreed.sum_values != 0 || agreed.value_width == 0 ? agreed.value_width : agreed.top_k;
      channels.value_bytes = round_up(4 * values, kRecordAlignment);
      channels.ledger_bytes = 4 * agreed.top_k;
    }
    channels.slice_bytes = call.row_bytes;
    while (true) {
      const int row_bytes = round_up(channels.slice_bytes, kRecordAlignment);
      channels.cell_bytes = combines ? channels.value_bytes + row_bytes : 0;
      channels.request_bytes = static_cast<int>(
          sizeof(Label) + (combines ? agreed.top_k * sizeof(ColumnRequest) : call.record.cells + row_bytes));
      if (channels.token_bytes() <= call.region.staging_slot_bytes || channels.slice_bytes <= kGranule) break;
      channels.slice_bytes = round_up(channels.slice_bytes / 2, kGranule);
    }
    channels.slices = ceil_div(call.row_bytes, channels.slice_bytes);
    channels.tokens = static_cast<int>(lesser(call.region.staging_slot_bytes / channels.token_bytes(),
                                              greater<int64_t>(1, context.round_bytes / call.row_bytes)));
    return channels;
  }

  /// What each token of a round takes of a slot, of the staging ring or of the boxes.
  [[nodiscard]] TF_SHARED int64_t token_bytes() const {
    return greater(
        shared * (request_bytes + int64_t{shared_cells} * cell_bytes) + cell_bytes + 2 * ledger_bytes,
        2 * width * (request_bytes + int64_t{reply_cells} * cell_bytes));
  }

  // Offsets in a slot of the staging ring.
  [[nodiscard]] TF_SHARED int64_t requests(int channel) const {
    return int64_t{channel} * tokens * request_bytes;
  }
  [[nodiscard]] TF_SHARED int64_t cells(int channel) const {
    return requests(shared) + int64_t{channel} * tokens * shared_cells * cell_bytes;
  }
  [[nodiscard]] TF_SHARED int64_t own_replies() const { return cells(shared); }
  /// There are two, since some warps may open a round while others still close the last one of its slot.
  [[nodiscard]] TF_SHARED int64_t ledger(int round) const {
    return own_replies() + int64_t{tokens} * (cell_bytes + round / kStagingSlots % 2 * ledger_bytes);
  }

  // Offsets in a slot of the boxes. Parties and channels count from 1.
  [[nodiscard]] TF_SHARED int64_t requests_out(int destination) const { return requests(destination - 1); }
  [[nodiscard]] TF_SHARED int64_t requests_in(int channel) const { return requests(width + channel - 1); }
  [[nodiscard]] TF_SHARED int64_t replies_out(int channel) const {
    return requests(2 * width) + int64_t{channel - 1} * tokens * reply_cells * cell_bytes;
  }
  [[nodiscard]] TF_SHARED int64_t replies_in(int destination) const {
    return replies_out(width + destination);
  }
};

}  // namespace tokenferry::protocol::net
