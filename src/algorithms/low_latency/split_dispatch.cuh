// The halves of a split dispatch. They post and read the same headers, counts and mailbox records as
// buffered/, so each rank chooses alone, for each half, whether these kernels or those run it.
#pragma once

#include "algorithms/low_latency/delivery.cuh"
#include "algorithms/low_latency/own_rows.cuh"
#include "algorithms/low_latency/plan_writer.cuh"

namespace tokenferry::low_latency {

/// Fills this rank's mailbox. Returns false if the block falls back.
template <Encoding kEncoding>
[[nodiscard]] TF_DEVICE bool send_to_mailbox(const Call& call) {
  const LowLatency& args = call.low_latency;
  const Routes routes(args);
  routes.clear(args.dispatch.bitmap_words);
  Machine::await_earlier_work(call);
  OwnRows<kEncoding> rows(call);
  Machine machine(block(), blocks());
  const Exchange<Machine> ex(machine, call);
  // A stride is all that lets ids repeat, and it needs the by-expert layout.
  const bool unusual = routes.mark_own<true>([&] { rows.start(); });
  if (TF_RARELY(__syncthreads_or(unusual || wipes_packets(ex.epoch)) != 0)) return false;
  Exit exit(call);
  exit.count();

  std::byte* mailbox = args.base + ex.mailbox_offset();
  TF_ROLLED
  for (; rows.more(); rows.advance())
    rows.convert().store(args, Place::in_record(call, record_of(call, mailbox, rows.task().token)),
                         rows.task().chunk);
  if (block() == blocks() - 1) write_header(ex, {kReady, new_plan_id(ex), 0, 0});
  TF_ROLLED
  for (uint32_t batch = planner() / 32 * blocks() + block(); 32 * batch < routes.size();
       batch += kWarps * blocks()) {
    const uint32_t index = 32 * batch + lane();
    const uint32_t column = routes.column_of(index);
    const Route route = routes.write_own_to_plan(call, index);
    if (index >= routes.size() || column >= args.top_k) continue;
    std::byte* record = record_of(call, mailbox, routes.token_of(index));
    at<Route>(record, 0)[column] = route;
    if (args.weights.data != nullptr)
      at<uint32_t>(record, call.record.weights)[column] = routes.choice(index).weight;
  }
  TF_ROLLED
  for (uint32_t bin = planner(); bin < args.experts + args.ranks; bin += kLowLatencyThreads) {
    uint32_t count[1];
    routes.count(bin, count);
    TF_ROLLED
    for (uint32_t rank = blocks() - 1 - block(); rank < args.ranks; rank += blocks()) {
      if (links()[rank] != nullptr) ex.counts(links()[rank], args.rank)[bin] = static_cast<int32_t>(count[0]);
    }
  }
  Machine::let_next_start();
  announce(ex, blocks());
  exit.finish(ex.epoch, false);
  return true;
}

/// Takes this rank's rows from the mailboxes of all.
template <bool kByExpert>
class MailboxReader {
 public:
  TF_DEVICE explicit MailboxReader(const Exchange<Machine>& ex)
      : ex_(ex), call_(ex.call), args_(call_.low_latency), counts_(call_) {}

  /// Returns false if the block falls back.
  [[nodiscard]] TF_DEVICE bool run() {
    Exit exit(call_);
    bool unusual = false;
    if (TF_RARELY(!complete_handshake(ex_, NoWork{}, [&] { unusual = load_counts(); }))) {
      exit.count(true);
      exit.finish(ex_.epoch, true);
      return true;
    }
    const Task first = load_task(row_warp());
    if (warp() == kSignalWarp) {
      const uint32_t max_tokens = consensus_of(ex_).max_tokens;
      if (lane() == 0) state().max_tokens = max_tokens;
    }
    if (kByExpert && args_.expert_stride == 0) unusual |= counts_.place_groups();
    if (TF_RARELY(__syncthreads_or(unusual) != 0)) return false;
    exit.count();
    Machine::let_next_start();
    take_rows(first);
    const PlanWriter<kByExpert, RunningCounts> writer(call_, ex_.epoch);
    writer.run(4, 0, [](uint32_t /*job*/) {});
    writer.do_extras(false);
    __syncthreads();
    exit.finish(ex_.epoch, !ex_.peers_stayed());
    return true;
  }

 private:
  /// A warp takes two chunks of one token of one rank, if that token has a row here.
  struct Task {
    uint32_t source;
    uint32_t token;
    uint32_t chunk;
    std::byte* record;
    Route route;
    uint32_t weight;
  };

  /// With each rank's limits. Returns whether the thread met something that only the throughput algorithm
  /// takes: a count whose sums might not fit 16 bits, a bin without room, or a rank that has masked itself.
  [[nodiscard]] TF_DEVICE bool load_counts() const {
    constexpr uint32_t kBatch = 8;
    bool unusual = false;
    const uint32_t bins = args_.experts + args_.ranks;
    const int32_t* posted = ex_.counts(args_.base, 0);
    TF_ROLLED
    for (uint32_t bin = thread(); bin < bins; bin += kLowLatencyThreads) {
      const uint32_t rank = bin - args_.experts;
      if (rank < args_.ranks) {
        const Target& target = ex_.header(args_.base, rank)->target;
        counts_.target(rank).row_limit = links()[rank] != nullptr ? target.row_limit : 0;
        counts_.target(rank).token_limit = links()[rank] != nullptr ? target.token_limit : 0;
        unusual |= args_.mask[args_.rank] != 0;
      }
      uint32_t sum = 0;
      TF_ROLLED
      for (uint32_t first = 0; first < args_.ranks; first += kBatch) {
        uint32_t counts[kBatch];
        for (uint32_t i = 0; i < kBatch; ++i)
          counts[i] = ptx::load_word_if(first + i < args_.ranks && links()[first + i] != nullptr,
                                        posted + ((first + i) * bins + bin));
        for (uint32_t i = 0; i < kBatch; ++i) {
          unusual |= counts[i] > kMaxLowLatencyTokens;
          if (first + i < args_.ranks) counts_.of(first + i)[bin] = sum;
          sum += counts[i];
        }
      }
      counts_.of(args_.ranks)[bin] = sum;
      unusual |= rank < args_.ranks ? counts_.lacks_room(rank, sum)
                                    : (args_.expert_stride != 0) & (sum > args_.expert_stride);
    }
    return unusual;
  }

  [[nodiscard]] TF_DEVICE Task load_task(uint32_t index) const {
    const uint32_t candidate = args_.dispatch.chunk_pairs.quotient(index);
    // Each rank starts with another source, which spreads the load over the links.
    uint32_t source = args_.dispatch.ranks.remainder(candidate) + args_.rank;
    if (source >= args_.ranks) source -= args_.ranks;
    const uint32_t token = args_.dispatch.ranks.quotient(candidate);
    Task task{source,
              token,
              2 * args_.dispatch.chunk_pairs.remainder(index),
              record_of(call_, links()[source] + ex_.mailbox_offset(), token),
              {-1},
              0};
    if (token < static_cast<uint32_t>(ex_.peers[source].tokens) && lane() < args_.top_k) {
      task.route = at<Route>(task.record, 0)[lane()];
      task.weight = ptx::load_word_if(ex_.agreed.weight_width != 0,
                                      at<uint32_t>(task.record, call_.record.weights) + lane());
    }
    return task;
  }

  TF_DEVICE void take_rows(Task next) const {
    TF_ROLLED
    for (uint32_t index = row_warp(); next.token < state().max_tokens;) {
      const Task task = next;
      const bool chose = task.route.expert >= 0 && task.route.rank == args_.rank;
      const uint32_t here = __ballot_sync(kAllLanes, chose);
      const Place from = Place::in_record(call_, task.record);
      Chunk chunks[2]{};
      if (here != 0) {
        for (uint32_t i = 0; i < 2; ++i) chunks[i] = Chunk::load(args_, from, task.chunk + i);
      }
      next = load_task(index += kWarps * blocks());
      if (here == 0) continue;
      const uint32_t ordinal = __shfl_sync(kAllLanes, task.route.token_ordinal, first_lane_of(here));
      TokenDelivery<kByExpert> delivery{task.source, task.token, lane(), task.weight,
                                        counts_.token_base(task.source, args_.rank) + ordinal};
      if (chose)
        delivery.place_choice(counts_, task.route.expert, args_.first_expert, task.route.expert_ordinal);
      if (task.chunk + 2 >= args_.chunks.size)
        delivery.write_entries(args_, args_.base, call_.header.target, kAllLanes);
      for (uint32_t i = 0; i < 2; ++i)
        delivery.store_here(call_, chunks[i], task.chunk + i, lane() == task.route.twin);
    }
  }

  const Exchange<Machine>& ex_;
  const Call& call_;
  const LowLatency& args_;
  const Counts<RunningCounts> counts_;
};

/// Returns false if the block falls back.
[[nodiscard]] TF_DEVICE bool receive_from_mailboxes(const Call& call) {
  Machine machine(block(), blocks());
  const Exchange<Machine> ex(machine, call);
  return TF_RARELY(call.low_latency.by_expert == 0) ? MailboxReader<false>(ex).run()
                                                    : MailboxReader<true>(ex).run();
}

}  // namespace tokenferry::low_latency
