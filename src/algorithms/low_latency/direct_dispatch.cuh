// A dispatch that writes each row once, to its final place.
//
// The ranks swap their counts and the addresses of their outputs while the first rows load. A fence and flags
// follow the rows.
#pragma once

#include "algorithms/low_latency/delivery.cuh"
#include "algorithms/low_latency/own_rows.cuh"
#include "algorithms/low_latency/plan_writer.cuh"
#include "algorithms/throughput/arrange_scales.hpp"

namespace tokenferry::low_latency {

template <Encoding kEncoding, bool kByExpert>
class DirectDispatch {
 public:
  /// Returns false if the block must try the next way.
  [[nodiscard]] TF_DEVICE static bool run(const Call& call) {
    Routes(call.low_latency).clear(call.low_latency.dispatch.bitmap_words + 1);
    Machine::await_earlier_work(call);
    release_earlier_work();
    return DirectDispatch(call).transfer();
  }

 private:
  /// In each packet of counts, from a rank with choices that only the throughput algorithm takes.
  static constexpr uint32_t kUnusual = 1U << 31U;

  TF_DEVICE explicit DirectDispatch(const Call& call)
      : call_(call),
        args_(call.low_latency),
        layout_(args_.dispatch),
        peers_(call),
        routes_(args_),
        counts_(call),
        rows_(call) {}

  [[nodiscard]] TF_DEVICE bool transfer() {
    if (warp() == kSignalWarp) {
      if (peers_.posts_header(kReachable)) peers_.post_header(global_scale_bits<kEncoding>(call_));
      if (block() == blocks() / 2) post_target<0, kTargetPackets - 1>();
      // After `release_earlier_work`, the last packet also says that peers may write this rank's outputs.
      if (posts_ready()) post_target<kTargetPackets - 1, kTargetPackets>();
      peers_.prefetch_flags();
    }
    bool unusual = routes_.template mark_own<kByExpert>([&] { rows_.start(); });
    peers_.store_links();
    // The others need not wait for the signal warp's fence, unless it has choices too.
    if ((routes_.size() > kWorkers) | (layout_.checks_layout != 0)) {
      unusual = __syncthreads_or(unusual) != 0;
    } else if (warp() != kSignalWarp) {
      unusual = ptx::sync_some_threads(kWorkers, unusual);
    } else {
      ptx::sync_some_threads<2>(32);  // Racecheck sees false races if a warp has passed fewer barriers.
    }
    if (TF_RARELY(layout_.checks_layout != 0)) unusual |= differs_from_given_layout(call_);
    if (planner() * kCountsPerPacket < layout_.bins) post_counts(unusual);
    Chunk first{};
    if (rows_.more()) first = rows_.convert();
    if (TF_RARELY(!peers_.agree(gather_bodies()))) return peers_.end_if_failed();
    const uint32_t rank = peers_.lane_rank();
    if (TF_RARELY(__any_sync(kAllLanes, counts_.lacks_room(rank, counts_.total(counts_.bin_of_rank(rank))))))
      return false;
    if (kByExpert && counts_.needs_placing() && TF_RARELY(!peers_.agree(counts_.place_groups())))
      return false;

    Machine::let_next_start();
    if (TF_RARELY(args_.streams != 0)) {
      write_rows<Hint::kStreams>(first);
    } else {
      write_rows<Hint::kNone>(first);
    }
    write_entries();
    __syncthreads();
    Exit exit(call_);
    const PlanWriter<kByExpert, SummedCounts> writer(call_, peers_.epoch());
    exit.count();
    if (warp() == 0) {
      peers_.swap_flags(0, kCompletion);
    } else {
      writer.run(4, (routes_.size() + 31) / 32,
                 [&](uint32_t job) { routes_.write_own_to_plan(call_, 32 * job + lane()); });
    }
    if (TF_RARELY(layout_.landing_step != 0)) arrange_scales();
    writer.do_extras(kByExpert);
    exit.finish(peers_.epoch(), peers_.failed);
    return true;
  }

  TF_DEVICE_COLD static bool differs_from_given_layout(const Call& call) {
    return __syncthreads_or(Routes(call.low_latency).differs_from(call.planning.layout, call.by_ranks)) != 0;
  }

  template <uint32_t kFirst, uint32_t kEnd>
  TF_DEVICE void post_target() const {
    Target target = call_.header.target;
    if (layout_.landing_step != 0) {
      target.scales = {call_.region.staging, layout_.landing_step, 4, 0};
      target.swizzled = 0;
    }
    const auto words = same_bits<cuda::Words<sizeof(Target) / 4>>(target);
    const auto word = [&](uint32_t index) { return index < sizeof(Target) / 4 ? words.word[index] : 0; };
    if (!has_bit(peers_.linked(), lane())) return;
    Packet* to = peers_.message(peers_.base(), args_.rank)->body;
    for (uint32_t i = kFirst; i < kEnd; ++i)
      ptx::store_packet(to + i, {{word(3 * i), word(3 * i + 1), word(3 * i + 2)}, peers_.tag()});
  }

  /// The blocks share out the ranks.
  TF_DEVICE void post_counts(bool unusual) const {
    uint32_t counts[kCountsPerPacket];
    routes_.count(planner() * kCountsPerPacket, counts);
    const Packet packet{{counts[0] | counts[1] << 16U | (unusual ? kUnusual : 0),
                         counts[2] | counts[3] << 16U, counts[4] | counts[5] << 16U},
                        peers_.tag()};
    TF_ROLLED
    for (uint32_t rank = block(); rank < args_.ranks; rank += blocks()) {
      if (links()[rank] != nullptr)
        ptx::store_packet(peers_.message(links()[rank], args_.rank)->body + (kTargetPackets + planner()),
                          packet);
    }
  }

  /// Files the bodies of all ranks' messages. Returns whether the thread objects to this way.
  [[nodiscard]] TF_DEVICE bool gather_bodies() {
    const uint32_t size = args_.ranks * layout_.body_packets.size;
    bool objects = false;
    TF_ROLLED
    for (uint32_t index = thread(); (index & ~31U) < size; index += kLowLatencyThreads) {
      const uint32_t source = layout_.body_packets.quotient(lesser(index, size - 1));
      const uint32_t within = layout_.body_packets.remainder(lesser(index, size - 1));
      const auto got = peers_.receive(kReachable, global_scale_bits<kEncoding>(call_), source, within == 0,
                                      peers_.message(args_.base, source)->body + within,
                                      [](Offers /*theirs*/) { return true; });
      objects |= !got.agrees | ((within >= kTargetPackets) & (got.packet.word[0] >= kUnusual));
      if (within == 0) {
        atomicMax(&state().max_tokens, got.offers.tokens());
        state().blocks[source] = got.offers.blocks();
      }
      if (index < size) counts_.add(source, within, got.packet);
    }
    // It empties L1, so warps that have received nothing leave it out.
    if ((thread() & ~31U) < size) ptx::fence_acquire_sys();
    return objects;
  }

  template <Hint kHint>
  TF_DEVICE void write_rows(Chunk contents) {
    TF_ROLLED
    while (rows_.more()) {
      const RowTask task = rows_.task();
      rows_.advance();
      const Choice choice = routes_.choice(routes_.index_in(task.token));
      const uint32_t rank = choice.rank();
      std::byte* base = links()[rank];
      const uint32_t owners = __ballot_sync(
          kAllLanes, (lane() < args_.top_k) & choice.owns_row() & (base != nullptr) & task.serves(rank));
      const uint32_t first_expert = first_expert_of(args_, rank);
      const uint32_t row = kByExpert ? counts_.expert_base(args_.rank, choice.expert(), first_expert) +
                                           routes_.ordinal(choice.expert(), task.token)
                                     : counts_.token_base(args_.rank, rank) +
                                           routes_.ordinal(counts_.bin_of_rank(rank), task.token);
      const Place place =
          Place::in_output(base, counts_.target(rank), row, kByExpert ? choice.expert() - first_expert : 0);
      contents.store_to_all<kHint>(args_, owners, place, task.chunk);
      if (rows_.more()) contents = rows_.convert();
    }
  }

  /// From the last warps on, each takes 32 choices to one rank.
  TF_DEVICE void write_entries() const {
    const uint32_t batches = (routes_.size() + 31) / 32;
    TF_ROLLED
    for (uint32_t task = kWarps * blocks() - 1 - row_warp(); task < batches * args_.ranks;
         task += kWarps * blocks()) {
      const uint32_t rank = layout_.ranks.remainder(task);
      const uint32_t index = 32 * layout_.ranks.quotient(task) + lane();
      const bool real = (index < routes_.size()) & (links()[rank] != nullptr);
      const uint32_t token = routes_.token_of(real ? index : 0);
      const Choice choice = routes_.choice(real ? index : 0);
      const uint32_t row =
          counts_.token_base(args_.rank, rank) + routes_.ordinal(counts_.bin_of_rank(rank), token);
      TokenDelivery<kByExpert> delivery{args_.rank, token, routes_.column_of(index), choice.weight, row};
      if (real & choice.chosen() & (choice.rank() == rank))
        delivery.place_choice(counts_, choice.expert(), first_expert_of(args_, rank),
                              kByExpert ? routes_.ordinal(choice.expert(), token) : 0);
      delivery.write_entries(args_, links()[rank], counts_.target(rank), routes_.lanes_of_token());
    }
  }

  /// Column-major and swizzled scales would cross a link a word at a time, so many land row by row. Once all
  /// blocks of all ranks are done, a warp moves a sector of each row of a group to its place.
  TF_DEVICE void arrange_scales() {
    peers_.await_all_flags(kCompletion);
    if (!peers_.agree(false)) return;
    const Extent& sectors = layout_.landing_sectors;
    const uint32_t tokens = counts_.total(counts_.bin_of_rank(args_.rank));
    const uint32_t groups = kByExpert ? args_.local_experts : (tokens + 31) / 32;
    TF_ROLLED
    for (uint32_t task = row_warp(); sectors.quotient(task) < groups; task += kWarps * blocks()) {
      const uint32_t group = sectors.quotient(task);
      const uint32_t word = kSectorWords * sectors.remainder(task);
      const uint32_t first =
          kByExpert ? counts_.first_row(args_.first_expert + group, args_.first_expert) : 32 * group;
      const uint32_t end =
          kByExpert ? first + counts_.total(args_.first_expert + group) : lesser(first + 32, tokens);
      TF_ROLLED
      for (uint32_t row = first + lane(); row < end; row += 32) {
        const Place to = Place::in_output(args_.base, call_.header.target, row, kByExpert ? group : 0);
        arrange_words<kSectorWords / 4>(
            advanced(args_.base + call_.region.staging + 4 * word, row, layout_.landing_step),
            advanced(to.scales, word, to.scale_step), to.scale_step, layout_.scale_words - word);
      }
    }
  }

  const Call& call_;
  const LowLatency& args_;
  const LowLatencyDispatch& layout_;
  Handshake peers_;
  const Routes routes_;
  const Counts<SummedCounts> counts_;
  OwnRows<kEncoding> rows_;
};

}  // namespace tokenferry::low_latency
