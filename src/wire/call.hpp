// Everything that a backend needs to run one call. It is passed by value, so that queued work reads no host
// memory that the caller can free.
#pragma once

#include "wire/layout.hpp"

namespace tokenferry::protocol {

enum FailureCode : std::uint8_t {
  kNoFailure,
  kTimedOut,
  kLost,
  kInterrupted,
  kGarbled,
  kAbandoned,
  kDisagrees,
  kNotReady,
  kWrongSize,
  kSpoiled,
  kBadIndex,
};

enum Phase : std::uint8_t { kPlanning, kHandshake, kTransfer, kCompletion };

/// Who waited for whom in which phase, or what the handshake found.
struct Failure {
  uint64_t epoch;
  int32_t code;
  int32_t operation;
  int32_t phase;
  int32_t peer;
  int32_t
      topic;  // kAbandoned: the peer's failure. kDisagrees: the word of Fingerprint. kNotReady: the status.
  int64_t first;   // kAbandoned: whom the peer waited for. kDisagrees: our value. kNotReady: the token.
  int64_t second;  // kDisagrees: the peer's value. kNotReady: the offending value.
};

/// Calls that take no epoch keep their order within a queue, and do not wait for those of another.
enum Queue : std::uint8_t {
  kSends,  // One per neighbour.
  kReceives = kSends + 2,
  kFetches = kReceives + 2,
  kQueues,
};

/// Holds the first failure that the host has not yet seen.
struct Report {
  uint32_t has_failure;  // Set by a call after it writes `failure`; cleared by the host after reading it.
  Failure failure;
};

/// Host memory that running calls can reach. It lives as long as the group's region.
struct HostLink {
  uint64_t timeout_ns;
  uint64_t counts_timeout_ns;  // A further limit for the calls whose counts the host awaits.
  uint32_t interrupt;
  uint32_t closing;
  uint32_t lost[kMaxRanks];
  uint64_t gave_up[kCallSlots][kMaxRanks];  // Flags of the ranks on other nodes.

  Report collectives;
  Report queues[kQueues];

  int64_t host_calls;  // The latest call that the host has reached. Ranks of the same process read it.

  // The counts of a plan with exact sizes.
  int32_t planned;
  int32_t received_tokens;
  int64_t rows;
  int32_t expert_counts[kMaxExperts];
};

enum Half : std::uint8_t { kSend = 1, kReceive = 2, kWhole = kSend | kReceive };

enum Element : std::uint8_t { kBf16, kFp16, kFp32 };

struct Call {
  Header header;

  // The group.
  Region region;
  std::byte* base;
  HostLink* host;
  int32_t rank;
  int32_t ranks;
  int32_t half;
  int32_t split_slot;
  int32_t mask_on_timeout;

  // The plan.
  int32_t* plan;
  PlanLayout tables;
  Placement placement;
  Divisor by_top_k;
  Divisor by_alignment;
  Divisor by_stride;
  Divisor by_ranks;
  Divisor by_other_ranks;
  Matrix choices;
  int32_t choice_bytes;
  int32_t report_counts;
  int32_t* add_counts;

  // Both transfers.
  Matrix x;
  Matrix weights;
  int32_t row_bytes;  // As they travel.
  int32_t small_batch_tokens;
  Record record;
  Cut with_rows;
  Cut without_rows;
  Cut in_mailbox;
  int64_t* wait_cycles;
  int64_t* crossed_bytes;

  // Dispatch.
  Matrix scales;
  Matrix aux_weights;
  Matrix scatter;
  int32_t scale_bytes;
  int32_t zero_padding;
  int32_t zero_tail;

  // Combine.
  Matrix out;
  Matrix bias[2];
  Matrix values;
  Matrix active;
  float* out_values;
  const int32_t* origins;
  int32_t given_rows;  // May be fewer than a capacity.
  int32_t bounce_rows;
  int32_t out_value_width;
  int32_t active_bytes;
  int32_t element;
  int32_t by_column;
};

/// A place that holds a token's row and scales.
struct RowRef {
  std::byte* row;
  std::byte* scales;
  int64_t scale_step;
};

enum TermKind : std::uint8_t {
  kPlain,      // total = fma(weight, row, total)
  kInGroup,    // partial = fma(weight, row, partial)
  kEndsGroup,  // The same; then the partial sum is rounded, added to the total and cleared.
};

struct alignas(16) Term {
  const std::byte* row;
  float weight;
  int32_t kind;
};

/// A range of bytes within a row.
struct Piece {
  int32_t begin;
  int32_t end;
  bool leads = false;  // One piece of each slice does the token's other work.
};

}  // namespace tokenferry::protocol
