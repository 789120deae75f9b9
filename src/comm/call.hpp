// Everything that a backend needs to run one call. It is passed by value, so that queued work reads no host
// memory that the caller can free.
#pragma once

#include "comm/formats/microscaling.hpp"
#include "comm/formats/row_format.hpp"
#include "comm/formats/sum_order.hpp"
#include "comm/host_link.hpp"
#include "comm/low_latency.hpp"
#include "comm/plan_layout.hpp"
#include "comm/record.hpp"
#include "comm/row_signals.hpp"
#include "comm/scratch.hpp"

namespace tokenferry::protocol {

enum Half : std::uint8_t { kSend = 1, kReceive = 2, kWhole = kSend | kReceive };

struct GroupView {
  Region region;
  std::byte* base;
  HostLink* host;
  int32_t rank;
  int32_t ranks;
};

struct PlanView {
  int32_t* plan;
  PlanLayout tables;
  Placement placement;
  Divisor by_top_k;
  Divisor by_alignment;
  Divisor by_stride;
  Divisor by_ranks;
  Divisor by_other_ranks;
};

/// What the caller says of its own choices; see `DispatchOptions::num_tokens_per_rank`.
struct GivenLayout {
  Matrix in_rank;
  const int32_t* per_rank;
  const int32_t* per_expert;

  [[nodiscard]] TF_SHARED bool given() const { return per_rank != nullptr; }
};

/// Of a call that makes its plan.
struct PlanArguments {
  Matrix choices;
  int32_t choice_bytes;
  int32_t report_counts;
  int32_t* add_counts;
  int32_t follows_balancing;
  GivenLayout layout;
};

/// Of both dispatch and combine.
struct TransferArguments {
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
};

struct DispatchArguments {
  RowFormat format;
  Matrix scales;
  Matrix aux_weights;
  Matrix scatter;
  int32_t zero_padding;
  int32_t zero_tail;
  int32_t only_delivers;  // The planning call before this one has brought the rows.
  int32_t owns_plan;      // It makes its plan, or follows the planning call of the same dispatch.
  const float* global_scale;
  /// The output, if the header's scales are only a landing place; see arrange_scales.hpp.
  ScaleLayout arranged_scales;
  int32_t arranges_swizzled;
};

struct CombineArguments {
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
  bool active_are_ids;
  Element element;
  SumOrder order;
  CastRow cast_row;
  Matrix global_scales;
  RowSignals signals;
};

struct GatherArguments {
  std::byte* results;
  int64_t bytes;
};

/// These come first, since a launch has the start of its arguments at hand soonest.
struct LowLatencyArguments {
  LowLatency low_latency;
};

struct Call : LowLatencyArguments, GroupView, PlanView, TransferArguments {
  Header header;
  int32_t half;
  int32_t split_slot;
  int32_t mask_on_timeout;
  PlanArguments planning;
  DispatchArguments dispatch;
  CombineArguments combine;
  GatherArguments gather;
};

/// What selects a low-latency kernel. Each holds only the code that its calls can run, since one that holds
/// all takes a microsecond longer.
struct LowLatencyKind {
  Half half;
  Offer first_way;
  bool by_expert;
  bool partial_sums;
  Encoding encoding;

  static LowLatencyKind of(const Call& call) {
    const LowLatency& args = call.low_latency;
    return {static_cast<Half>(call.half), args.offers.first(), args.by_expert != 0,
            call.combine.order.partial_sums, call.dispatch.format.encoding};
  }
};

/// Across nodes, the call that plans a dispatch with exact sizes also sends its rows.
TF_SHARED bool plans_and_sends(const Call& call) {
  return call.header.fingerprint.operation == kPlan && call.row_bytes != 0;
}

}  // namespace tokenferry::protocol
