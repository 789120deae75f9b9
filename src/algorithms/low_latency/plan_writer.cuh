// Writes a plan's tables, and the outputs that no sender writes. The dispatch itself reads none of this, so
// these are jobs for the last warps, which have the least else to do, and no job waits for another.
#pragma once

#include "algorithms/low_latency/counts.cuh"

namespace tokenferry::low_latency {

template <bool kByExpert, class Sent>
class PlanWriter {
 public:
  const uint64_t epoch;

  TF_DEVICE PlanWriter(const Call& call, uint64_t call_epoch)
      : epoch(call_epoch), call_(call), args_(call.low_latency), counts_(call), tables_(call.tables) {}

  /// The last `writers` warps of every block do the jobs, and `more` of the caller's. The block's state has
  /// the most tokens of any rank.
  template <class Job>
  TF_DEVICE void run(uint32_t writers, uint32_t more, Job other_job) const {
    if (warp() < kWarps - writers) return;
    const uint32_t first = kWarps * blocks() - 1 - row_warp();
    const uint32_t own_jobs = 2 + (kByExpert ? 2 * args_.ranks : 1 + args_.ranks);
    TF_ROLLED
    for (uint32_t job = first; job < own_jobs + more; job += writers * blocks()) {
      if (job >= own_jobs) {
        other_job(job - own_jobs);
      } else if (job == 0) {
        describe_groups();
      } else if (job == 1) {
        describe_ranks();
      } else if (job < 2 + args_.ranks) {
        describe_source(job - 2);
      } else if constexpr (kByExpert) {
        describe_destination(job - 2 - args_.ranks);
      } else {
        describe_token_returns();
      }
    }
    if (!kByExpert) clear_unused_ids(32 * (writers * blocks() - 1 - first) + lane(), 32 * writers * blocks());
  }

  /// Called by all threads. `by_choice` says that each choice crossed a link, not each token.
  TF_DEVICE void do_extras(bool by_choice) const {
    if (TF_RARELY(args_.has_extras != 0)) do_extras(call_, by_choice);
  }

 private:
  TF_DEVICE_COLD static void do_extras(const Call& call, bool by_choice) {
    const LowLatency& args = call.low_latency;
    const Counts<Sent> counts(call);
    if ((call.dispatch.zero_padding | call.dispatch.zero_tail) != 0) {
      fill_unused_rows(Machine(block(), blocks()), call, counts.total(counts.bin_of_rank(args.rank)),
                       [&](int local) { return counts.gap_after(local); });
    }
    if (call.crossed_bytes == nullptr || block() != 0) return;
    const uint32_t first = by_choice ? args.first_expert : counts.bin_of_rank(args.rank);
    const int64_t bytes = call.row_bytes + 4 * args.dispatch.scale_words;
    for (uint32_t bin = first + thread(); bin < first + (by_choice ? args.local_experts : 1);
         bin += kLowLatencyThreads)
      Machine::accumulate(call.crossed_bytes, (counts.total(bin) - counts.sent(args.rank, bin)) * bytes);
  }

  TF_DEVICE void clear_unused_ids(uint32_t thread, uint32_t threads) const {
    const Target& target = call_.header.target;
    const uint32_t row_words = target.ids == 0 ? 0 : args_.top_k * target.id_bytes / 4;
    TF_ROLLED
    for (uint32_t word = counts_.total(counts_.bin_of_rank(args_.rank)) * row_words + thread;
         word < target.token_limit * row_words; word += threads)
      at<int32_t>(args_.base, target.ids)[word] = -1;
  }

  [[nodiscard]] TF_DEVICE uint32_t* table(uint32_t offset) const {
    return reinterpret_cast<uint32_t*>(args_.plan) + offset;
  }
  [[nodiscard]] TF_DEVICE uint64_t* wide_table(uint32_t offset) const {
    return reinterpret_cast<uint64_t*>(table(offset));
  }
  [[nodiscard]] TF_DEVICE Segment* segments() const {
    return reinterpret_cast<Segment*>(table(args_.returns.segments));
  }

  /// The cells that `source` keeps for the experts of the ranks before `rank`.
  [[nodiscard]] TF_DEVICE uint32_t cells_before(uint32_t source, uint32_t rank) const {
    uint32_t sum = 0;
    TF_BY_FOUR
    for (uint32_t expert = lane(); expert < first_expert_of(args_, rank); expert += 32)
      sum += counts_.sent(source, expert);
    return __reduce_add_sync(kAllLanes, sum);
  }

  /// What one rank sent here.
  TF_DEVICE void describe_source(uint32_t source) const {
    uint32_t first = 0;
    for_lanes(args_.local_experts, [&](uint32_t local, bool real) {
      if (!real) return;
      const uint32_t before = counts_.before(source, args_.first_expert + local);
      first += before;
      wide_table(tables_.source_ranges)[local * args_.ranks + source] =
          uint64_t{before} << 32U | counts_.sent(source, args_.first_expert + local);
    });
    if (!kByExpert) return;
    const uint32_t cell = cells_before(source, args_.rank);
    first = __reduce_add_sync(kAllLanes, first);
    uint32_t sent = 0;
    counts_.for_experts_of(args_.rank, [&](uint32_t expert, bool real) {
      const uint32_t rows = real ? counts_.sent(source, expert) : 0;
      const uint32_t within = Machine::running_sum_as(rows, sent);
      if (real)
        segments()[source * args_.local_experts + expert - args_.first_expert] = {
            first + within, counts_.expert_base(source, expert, args_.first_expert), cell + within, rows};
    });
  }

  /// Where this rank's rows went on one rank, and the cells to which they come back.
  TF_DEVICE void describe_destination(uint32_t rank) const {
    uint32_t cell = cells_before(args_.rank, rank);
    counts_.for_experts_of(rank, [&](uint32_t expert, bool real) {
      const uint32_t first = Machine::running_sum_as(real ? counts_.sent(args_.rank, expert) : 0, cell);
      if (!real) return;
      table(tables_.expert_bases)[expert] =
          links()[rank] != nullptr ? counts_.expert_base(args_.rank, expert, first_expert_of(args_, rank))
                                   : kNoRow;
      table(args_.returns.cells)[expert] = first;
    });
  }

  /// In the by-token layout, a lane does both for a rank.
  TF_DEVICE void describe_token_returns() const {
    uint32_t own_cells = 0;
    for_lanes(args_.ranks, [&](uint32_t rank, bool real) {
      const uint32_t own_cell =
          Machine::running_sum_as(real ? counts_.sent(args_.rank, counts_.bin_of_rank(rank)) : 0, own_cells);
      if (!real) return;
      table(args_.returns.cells)[rank] = own_cell;
      uint32_t cell = 0;
      TF_BY_FOUR
      for (uint32_t earlier = 0; earlier < args_.rank; ++earlier)
        cell += counts_.sent(rank, counts_.bin_of_rank(earlier));
      const uint32_t row = counts_.token_base(rank, args_.rank);
      segments()[rank] = {row, row, cell, counts_.sent(rank, counts_.bin_of_rank(args_.rank))};
    });
  }

  TF_DEVICE void describe_groups() const {
    const uint32_t limit = kByExpert ? call_.header.target.row_limit : kNoRow;
    uint32_t end = 0;
    uint32_t packed_end = 0;
    for_lanes(args_.local_experts, [&](uint32_t local, bool real) {
      const uint32_t rows = real ? counts_.total(args_.first_expert + local) : 0;
      const uint32_t size = real ? counts_.padded(rows) : 0;
      const uint32_t start = Machine::running_sum_as(size, end);
      const uint32_t packed = Machine::running_sum_as(rows, packed_end);
      if (!real) return;
      const uint32_t offset = lesser(start, limit);
      table(tables_.expert_offsets)[local] = offset;
      table(tables_.expert_ends)[local] = offset + rows;
      table(tables_.expert_counts)[local] = rows;
      table(tables_.packed_offsets)[local] = packed;
      wide_table(tables_.padded_counts)[local] = lesser(start + size, limit) - offset;
      count_rows<Machine>(call_, local, rows);
      if (call_.planning.add_counts != nullptr) atomicAdd(call_.planning.add_counts + local, rows);
    });
    table(tables_.expert_offsets)[args_.local_experts] = lesser(end, limit);
    table(tables_.packed_offsets)[args_.local_experts] = packed_end;
  }

  TF_DEVICE void describe_ranks() const {
    for_lanes(args_.ranks, [&](uint32_t rank, bool real) {
      if (!real) return;
      table(tables_.rank_offsets)[rank] = counts_.token_base(rank, args_.rank);
      table(tables_.row_limits)[rank] = links()[rank] == nullptr ? 0
                                        : kByExpert              ? counts_.row_limit(rank)
                                                                 : counts_.token_limit(rank);
      table(tables_.token_bases)[rank] =
          links()[rank] != nullptr ? counts_.token_base(args_.rank, rank) : kNoRow;
    });
    table(tables_.rank_offsets)[args_.ranks] = counts_.total(counts_.bin_of_rank(args_.rank));
    *table(tables_.overflow) = 0;
    *table(tables_.id) = new_plan_id(*this);
    *table(tables_.most_tokens) = 1 + state().max_tokens;
  }

  const Call& call_;
  const LowLatency& args_;
  const Counts<Sent> counts_;
  const PlanLayout& tables_;
};

}  // namespace tokenferry::low_latency
