// The rows of a dispatch that nobody sends: the padding of groups, and the end of a capacity.
#pragma once

#include "kernels/dispatch/outputs.hpp"

namespace tokenferry::protocol {

/// Some threads set the ids of this rank's rows from `first` on to -1.
TF_DEVICE void clear_ids(const Call& call, int first, int thread, int threads) {
  const Target& target = call.header.target;
  if (target.ids == 0) return;
  const int64_t row_words = call.header.fingerprint.top_k * (target.id_bytes >> 2);
  int32_t* words = at<int32_t>(call.base, target.ids);
  TF_ROLLED
  for (int64_t word = first * row_words + thread; word < target.token_limit * row_words; word += threads)
    words[word] = -1;
}

template <class Machine>
TF_DEVICE void clear_ids(const Machine& m, const Call& call, int first) {
  clear_ids(call, first, m.block() * m.threads() + m.thread(), m.blocks() * m.threads());
}

/// A warp zeroes one of this rank's rows, with its scales and weights.
template <class Machine>
TF_DEVICE void zero_row(const Machine& m, const Call& call, int row) {
  const Target& target = call.header.target;
  const RowRef ref = ref_in(call.base, target, call.by_stride, row);
  m.zero(ref.row, call.row_bytes);
  TF_ROLLED
  for (int byte = m.lane(); byte < call.header.fingerprint.scale_count * call.dispatch.format.scale_bytes;
       byte += Machine::kLanes) {
    ref.scales[byte / call.dispatch.format.scale_bytes * ref.scale_step +
               byte % call.dispatch.format.scale_bytes] = std::byte{0};
  }
  const int width = call.header.fingerprint.by_expert != 0
                        ? 1
                        : greater(call.header.fingerprint.weight_width, call.header.fingerprint.aux_width);
  TF_ROLLED
  for (int index = m.lane(); index < width; index += Machine::kLanes) {
    if (target.weights != 0) at<float>(call.base, target.weights)[int64_t{row} * width + index] = 0;
    if (target.aux_weights != 0) at<float>(call.base, target.aux_weights)[int64_t{row} * width + index] = 0;
  }
}

/// Where the real rows of a group end, and where the next group starts.
struct Gap {
  int begin;
  int end;
};

/// All warps fill the rows that no sender writes, so this needs no ordering with the transfer. `gap_after(l)`
/// describes the group of a local expert.
template <class Machine, class GapAfter>
TF_DEVICE void fill_unused_rows(const Machine& m, const Call& call, int received, GapAfter gap_after) {
  const bool by_expert = call.header.fingerprint.by_expert != 0;
  clear_ids(m, call, received);
  if (call.dispatch.zero_padding == 0 && call.dispatch.zero_tail == 0) return;
  const WarpScheduler scheduler(m);
  const int groups = call.placement.experts_on(call.rank);
  // One gap follows each group, and the tail is the last.
  const int gaps = call.dispatch.zero_tail != 0 ? groups + 1 : groups;
  int skipped = 0;
  TF_ROLLED
  for (int index = by_expert && call.dispatch.zero_padding != 0 ? 0 : groups; index < gaps; ++index) {
    Gap gap = by_expert && groups != 0 ? gap_after(lesser(index, groups - 1)) : Gap{};
    if (index == groups)
      gap = by_expert ? Gap{gap.end, call.header.target.row_limit}
                      : Gap{received, call.header.target.token_limit};
    TF_ROLLED
    for (int row = gap.begin + (scheduler.member + scheduler.size - skipped) % scheduler.size; row < gap.end;
         row += scheduler.size)
      zero_row(m, call, row);
    skipped = (skipped + greater(0, gap.end - gap.begin)) % scheduler.size;
  }
}

template <class Machine>
TF_DEVICE void fill_unused_rows(const Exchange<Machine>& ex) {
  const PlanLayout& tables = ex.call.tables;
  fill_unused_rows(ex.m, ex.call, ex.table(tables.rank_offsets)[ex.call.ranks], [&](int local) {
    return Gap{ex.table(tables.expert_ends)[local], ex.table(tables.expert_offsets)[local + 1]};
  });
}

}  // namespace tokenferry::protocol
