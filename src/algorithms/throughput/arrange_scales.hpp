// The kernel after a large dispatch with column-major or swizzled scales. Written to their final places,
// those would cross a link four bytes at a time. So senders write them row by row, and the receiver arranges
// them.
#pragma once

#include "comm/call.hpp"
#include "comm/warp_scheduler.hpp"

namespace tokenferry::protocol {

/// The end of the rows that the dispatch has written, in one group of a stride or in the whole layout.
TF_DEVICE int end_of_written_rows(const Call& call, int group, bool strided) {
  const int32_t* plan = call.plan;
  const int rows = call.header.target.layout_rows;
  if (call.dispatch.zero_tail != 0 || (strided && call.dispatch.zero_padding != 0)) return rows;
  if (call.header.fingerprint.by_expert == 0)
    return lesser(plan[call.tables.rank_offsets + call.ranks], rows);
  if (strided) return plan[call.tables.expert_ends + group];
  return lesser(plan[call.tables.expert_offsets + call.placement.experts_on(call.rank)], rows);
}

/// One lane moves up to `kVectors` times four words of a row, which start at a multiple of 16 bytes.
template <int kVectors>
TF_DEVICE void arrange_words(const std::byte* from, std::byte* to, int64_t step, int words) {
  struct alignas(16) Four {
    uint32_t word[4];
  };
  Four loaded[kVectors]{};
  for (int i = 0; i < kVectors; ++i) {
    if (4 * i < words) loaded[i] = load_bits<Four>(from + std::ptrdiff_t{16} * i);
  }
  for (int i = 0; i < 4 * kVectors; ++i) {
    if (i < words) store_bits(to + i * step, loaded[i / 4].word[i % 4]);
  }
}

TF_DEVICE void arrange_row(const std::byte* from, std::byte* to, int64_t step, int words) {
  constexpr int kInFlight = 7;
  TF_ROLLED
  for (int first = 0; first < words; first += 4 * kInFlight)
    arrange_words<kInFlight>(from + std::ptrdiff_t{4} * first, to + first * step, step, words - first);
}

/// Neighbouring lanes take the rows whose words are neighbours in the output.
template <class Machine>
TF_DEVICE void arrange_scales(const Machine& m, const Call& call) {
  m.await_earlier_work(call);
  const Fingerprint& agreed = call.header.fingerprint;
  const Target& target = call.header.target;
  const ScaleLayout& arranged = call.dispatch.arranged_scales;
  const bool swizzled = call.dispatch.arranges_swizzled != 0;
  const bool strided = agreed.by_expert != 0 && agreed.expert_stride != 0;
  const int group_rows = strided ? agreed.expert_stride : target.layout_rows;
  const int group_tasks = round_up(group_rows, kSwizzleRows) / Machine::kLanes;
  const int tasks = (strided ? call.placement.experts_on(call.rank) : 1) * group_tasks;
  const WarpScheduler scheduler(m);
  TF_ROLLED
  for (int task = scheduler.member; task < tasks; task += scheduler.size) {
    const int group = task / group_tasks;
    int place = task % group_tasks * Machine::kLanes + m.lane();
    if (swizzled) place = place / kSwizzleRows * kSwizzleRows + place % 4 * 32 + place % kSwizzleRows / 4;
    const int row = group * group_rows + place;
    if (place >= group_rows || row >= end_of_written_rows(call, group, strided)) continue;
    arrange_row(call.base + target.scales.offset(row, call.by_stride, false),
                call.base + arranged.offset(row, call.by_stride, swizzled), arranged.step,
                agreed.scale_count);
  }
  m.let_next_start();
}

}  // namespace tokenferry::protocol
