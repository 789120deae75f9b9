#include "algorithms/throughput/select.hpp"

#include <algorithm>
#include <utility>

namespace tokenferry::protocol {
namespace {

/// One block plans while the others fill the mailbox, which pays once there are three of those.
constexpr int kLeastBlocksToFillLate = 4;

/// Has scales that are not row-major land row by row, in the end of a staging slot, which no round uses.
void select_landing_place(Call& call) {
  Target& target = call.header.target;
  if (!scatters_scales(call)) return;
  const int64_t row_step = round_up(4 * call.header.fingerprint.scale_count, 32);
  const auto bytes = round_up<int64_t>(row_step * target.layout_rows, 128);
  const int64_t in_use = std::max(call.with_rows.tokens * call.with_rows.record_bytes,
                                  call.without_rows.tokens * call.without_rows.record_bytes);
  if (in_use + bytes > call.region.staging_slot_bytes) return;
  const ScaleLayout landing{call.region.staging + call.region.staging_slot_bytes - bytes, row_step, 4, 0};
  call.dispatch.arranged_scales = std::exchange(target.scales, landing);
  call.dispatch.arranges_swizzled = std::exchange(target.swizzled, 0);
}

void select_dispatch(Call& call, const Thresholds& thresholds, const Circumstances& known) {
  Header& header = call.header;
  const Fingerprint& agreed = header.fingerprint;
  if (call.ranks == 1) return;
  if (!known.reachable) {
    header.flags |= kStaged;
  } else if (int64_t{header.tokens} * call.row_bytes > thresholds.scattered_scales_bytes) {
    select_landing_place(call);
  }
  const bool small =
      thresholds.eager_bytes > 0 && int64_t{header.tokens} * call.row_bytes <= thresholds.eager_bytes;
  if (!small || header.tokens > mailbox_tokens(call)) return;
  header.flags |= kEager;
  if (agreed.operation == kPlanAndDispatch && known.blocks >= kLeastBlocksToFillLate &&
      header.tokens * agreed.top_k <= kChoicesPerPlanner)
    header.flags |= kFillsLate;
}

/// Only the device knows whether the rows in use of a capacity fit, so it picks between this and staging.
void select_bounce_buffer(Call& call, const Thresholds& thresholds) {
  // The buffer takes every row, where the staging ring takes one sum for a token's rows on a rank. That
  // outweighs the ring's two round trips from about half of `small_batch_bytes`.
  if (call.combine.order.partial_sums && call.header.tokens > call.small_batch_tokens / 2) return;
  const int64_t step = round_up(call.row_bytes, 128);
  const int64_t room = std::min(call.region.bounce_bytes, thresholds.bounce_bytes) / step;
  if (room == 0) return;
  call.combine.bounce_rows = static_cast<int>(std::min<int64_t>(room, call.combine.given_rows));
  call.header.flags |= kBounced;
  call.header.target.x = call.region.bounce;
  call.header.target.x_step = step;
}

void select_combine(Call& call, const Thresholds& thresholds, const Circumstances& known) {
  if (call.ranks == 1 || known.reachable) return;
  call.header.flags |= kStaged;
  // Rows must be copied anyway, and the mailbox saves the two round trips of the staging ring.
  const bool fits = known.max_tokens && *known.max_tokens <= mailbox_tokens(call) &&
                    (!call.combine.order.partial_sums || *known.max_tokens <= call.small_batch_tokens);
  if (fits && call.combine.origins != nullptr) {
    call.header.flags |= kEager;
  } else {
    select_bounce_buffer(call, thresholds);
  }
}

}  // namespace

void select_throughput_ways(Call& call, const Thresholds& thresholds, const Circumstances& known) {
  const bool combines = call.header.fingerprint.operation == kCombine;
  combines ? select_combine(call, thresholds, known) : select_dispatch(call, thresholds, known);
}

}  // namespace tokenferry::protocol
