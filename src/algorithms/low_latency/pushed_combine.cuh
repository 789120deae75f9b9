// A combine of rows that peers cannot read: they are copied to the staging area of the token's rank.
//
// A block pushes its slice of every row and sums the same slice, so it waits for one block of each rank. A
// large slice goes in stages. Each is summed while it is in L2 and is then discarded, so the copy never
// reaches memory.
#pragma once

#include "algorithms/low_latency/returns.cuh"
#include "algorithms/low_latency/sums.cuh"

namespace tokenferry::low_latency {

template <bool kByExpert, bool kPartialSums>
class PushedCombine {
 public:
  TF_DEVICE explicit PushedCombine(const Call& call)
      : call_(call), args_(call.low_latency), layout_(args_.combine), peers_(call), terms_(call, 0) {}

  /// Returns false if the block must try the next way.
  [[nodiscard]] TF_DEVICE bool run() {
    return args_.streams != 0 ? transfer<Hint::kStreams>() : transfer<Hint::kNone>();
  }

 private:
  static constexpr uint32_t kBatch = 6;

  /// A thread keeps to one vector of a stage, and takes every `step`th of the listed rows.
  struct Column {
    uint32_t vector;
    uint32_t first;
    uint32_t step;
    uint32_t rows;
  };

  struct Batch {
    Vector loaded[kBatch];
  };

  /// The first rows load during the handshake.
  template <Hint kHint>
  [[nodiscard]] TF_DEVICE bool transfer() {
    const uint32_t rows = lesser(peers_.load_rows(), kMaxReturns);
    bool objects = false;
    Batch batch{};
    Column column{};
    if (warp() == kSignalWarp) {
      objects = swap_ready();
    } else {
      list_returns();
      ptx::sync_some_threads(kWorkers);
      column = column_of(0, rows);
      batch = load<kHint>(column);
    }
    if (TF_RARELY(!peers_.agree(objects))) return peers_.end_if_failed();

    Machine::let_next_start();
    store(column, batch);
    push_and_sum<kHint>(rows);
    return true;
  }

  /// Returns whether the lane objects to this way.
  [[nodiscard]] TF_DEVICE bool swap_ready() {
    const auto got = peers_.swap_ready(kPushes);
    const bool own = lane() == args_.rank;
    const bool linked = has_bit(peers_.linked(), lane());
    state().sources[lane()] = own ? TermSource{args_.x.data, args_.x.row_step}
                                  : TermSource{args_.base + call_.region.staging, layout_.cell_bytes};
    state().destinations[lane()] = linked && !own ? peers_.base() + call_.region.staging : nullptr;
    // With other blocks, their slices of a row would differ.
    return !got.agrees || (linked && got.offers.blocks() != blocks());
  }

  [[nodiscard]] TF_DEVICE uint32_t first_vector(uint32_t stage) const {
    return block() * layout_.slice_vectors + stage * layout_.stage_vectors.size;
  }
  [[nodiscard]] TF_DEVICE uint32_t end_vector() const {
    return lesser((block() + 1) * layout_.slice_vectors, args_.vectors);
  }

  /// In step s, stage s is pushed, stage s - 1 is signalled, and stage s - 2 is summed. The handshake is
  /// loaded again where it is needed, which leaves the rows all registers.
  template <Hint kHint>
  TF_DEVICE void push_and_sum(uint32_t rows) const {
    bool failed = false;
    TF_ROLLED
    for (uint32_t step = 0; !failed; ++step) {
      if (warp() != kSignalWarp) {
        if (step >= 2) sum_stage<kHint>(first_vector(step - 2), layout_.stage_vectors, end_vector());
        if (step < layout_.stages) push<kHint>(column_of(step, rows), step == 0 ? 1 : 0);
      } else if (step - 1 < layout_.stages) {
        Handshake signals(call_);
        // Flags count vectors, so each rank can choose the width of its stages.
        signals.swap_flags(lesser(step * layout_.stage_vectors.size, layout_.slice_vectors), kTransfer);
        failed = signals.failed;
      }
      if (step == 1)
        failed |= terms_.list<kByExpert, kPartialSums>(
            [&] { return Handshake(call_).epoch(); },
            [&](const Whereabouts& term) { return term.route.rank == args_.rank ? term.row : term.cell; });
      if (step > layout_.stages) break;
      failed = __syncthreads_or(failed) != 0;
    }
    const uint64_t epoch = Handshake(call_).epoch();
    Exit exit(call_);
    exit.count(failed);
    terms_.count_crossed_bytes();
    exit.finish(epoch, failed);
  }

  /// The workers turn the plan's segments into a list of rows to push.
  TF_DEVICE void list_returns() const {
    constexpr uint32_t kSharers = kByExpert ? 1 : 32;
    TF_ROLLED
    for (uint32_t index = thread() / kSharers; index < args_.ranks * peers_.segments_per_rank();
         index += kWorkers / kSharers) {
      const Segment segment = peers_.segments()[index];
      const uint32_t rank = kByExpert ? layout_.local_experts.quotient(index) : index;
      const uint32_t rows = peers_.most_tokens() == ~0U
                                ? 0
                                : lesser(segment.rows, kMaxReturns - lesser(segment.first, kMaxReturns));
      TF_ROLLED
      for (uint32_t i = thread() % kSharers; i < rows; i += kSharers)
        state().returned[segment.first + i] = {segment.row + i, (segment.cell + i) << 8U | rank};
    }
  }

  [[nodiscard]] TF_DEVICE Column column_of(uint32_t stage, uint32_t rows) const {
    const Extent& width = layout_.stage_vectors;
    const uint32_t vector = first_vector(stage) + width.remainder(thread());
    const uint32_t first = width.quotient(thread());
    const uint32_t step = width.quotient(kWorkers);
    return {vector, first, step, (first < step) & (vector < end_vector()) ? rows : 0};
  }

  /// Past the last row, this gives one that stays here.
  [[nodiscard]] TF_DEVICE ReturnedRow returned(const Column& column, uint32_t turn) const {
    const uint32_t index = column.first + turn * column.step;
    return index < column.rows ? state().returned[index] : ReturnedRow{0, args_.rank};
  }

  /// Until the handshake has found the plan sound, the list may hold anything.
  template <Hint kHint>
  [[nodiscard]] TF_DEVICE Batch load(const Column& column) const {
    Batch batch;
    for (uint32_t i = 0; i < kBatch; ++i) {
      const ReturnedRow back = returned(column, i);
      batch.loaded[i] =
          ptx::load_if<kHint>(((back.origin & 0xFFU) != args_.rank) & (back.row < layout_.given_rows),
                              advanced(args_.x.data + 16 * column.vector, back.row, args_.x.row_step));
    }
    return batch;
  }

  TF_DEVICE void store(const Column& column, const Batch& batch) const {
    for (uint32_t i = 0; i < kBatch; ++i) {
      const uint32_t origin = returned(column, i).origin;
      std::byte* staging = state().destinations[origin & 0xFFU];
      ptx::store_if<Hint::kKeeps>(staging != nullptr,
                                  staging + ((origin >> 8U) * layout_.cell_bytes + 16 * column.vector),
                                  batch.loaded[i]);
    }
  }

  template <Hint kHint>
  TF_DEVICE void push(Column column, uint32_t first_batch) const {
    TF_ROLLED
    for (column.first += first_batch * kBatch * column.step; column.first < column.rows;
         column.first += kBatch * column.step)
      store(column, load<kHint>(column));
  }

  /// Eight lanes share a line of each term. Sums start from the last worker, since the first have more to
  /// push.
  template <Hint kHint>
  TF_DEVICE void sum_stage(uint32_t first_vector, const Extent& width, uint32_t end) const {
    TF_ROLLED
    for (uint32_t index = planner(); (index & ~31U) < args_.tokens * width.size; index += kWorkers) {
      const uint32_t token = width.quotient(index);
      const uint32_t vector = first_vector + width.remainder(index);
      const bool real = token < args_.tokens && (vector & ~7U) < end;
      if (real) sum_vectors<kPartialSums, 1, 0, kHint>(call_, terms_, token, vector, end);
      __syncwarp();
      if (!real) continue;
      for_batches(terms_, token, [&](const ListedTerm* batch) {
        const ListedTerm term = batch[lane() % 8];
        if (term.present() && term.rank != args_.rank)
          ptx::discard_line(args_.base + call_.region.staging +
                            (term.index * layout_.cell_bytes + 16 * (vector & ~7U)));
      });
    }
  }

  const Call& call_;
  const LowLatency& args_;
  const LowLatencyCombine& layout_;
  Returns<kByExpert> peers_;
  const Terms terms_;
};

}  // namespace tokenferry::low_latency
