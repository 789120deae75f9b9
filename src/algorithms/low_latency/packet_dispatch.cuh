// The dispatch of the smallest batches: one trip and no fence.
//
// Every rank gets all ranks' choices and, as packets, the rows that it needs. It plans for all and puts its
// rows in place itself. Each rank has an equal share of 64 token numbers, so the tokens in a bin are 64 bits.
#pragma once

#include "algorithms/low_latency/delivery.cuh"
#include "algorithms/low_latency/own_rows.cuh"
#include "algorithms/low_latency/plan_writer.cuh"

namespace tokenferry::low_latency {

template <Encoding kEncoding, bool kByExpert>
class PacketDispatch {
 public:
  /// Returns false if the block must try the next way.
  [[nodiscard]] TF_DEVICE static bool run(const Call& call) {
    Routes(call.low_latency).clear(2);
    Machine::await_earlier_work(call);
    return PacketDispatch(call).transfer();
  }

 private:
  /// The last warps write tables, and no rows.
  static constexpr uint32_t kTableWarps = 2;
  static constexpr uint32_t kRowWarps = kWarps - kTableWarps;

  TF_DEVICE explicit PacketDispatch(const Call& call)
      : call_(call),
        args_(call.low_latency),
        layout_(args_.dispatch),
        peers_(call),
        routes_(args_),
        counts_(call) {}

  [[nodiscard]] TF_DEVICE bool transfer() {
    if (peers_.posts_header(kSendsPackets)) peers_.post_header(global_scale_bits<kEncoding>(call_));
    if ((planner() & ~31U) < posted_choices()) post_choices();
    send_rows();
    peers_.store_links();
    if (TF_RARELY(!peers_.agree(mark_choices()))) return peers_.end_if_failed();
    // With a stride, the host has made sure that every group has room.
    if (kByExpert && args_.expert_stride == 0 && TF_RARELY(!peers_.agree(counts_.place_groups())))
      return false;
    const uint32_t rank = peers_.lane_rank();
    if (TF_RARELY(
            __any_sync(kAllLanes, counts_.total(counts_.bin_of_rank(rank)) > counts_.token_limit(rank)))) {
      __syncthreads();
      return false;
    }

    Machine::let_next_start();
    Exit exit(call_);
    const PlanWriter<kByExpert, MarkedCounts> writer(call_, peers_.epoch());
    if (warp() < kRowWarps) {
      receive_rows();
    } else {
      exit.count();
      write_tables(writer);
    }
    writer.do_extras(false);
    exit.finish(peers_.epoch(), peers_.failed);
    return true;
  }

  // In a slot, the choices of all tokens come first.
  [[nodiscard]] TF_DEVICE Packet* choice_packet(std::byte* owner, uint32_t index) const {
    return peers_.row_packet(owner, index);
  }
  [[nodiscard]] TF_DEVICE Packet* chunk_packets(std::byte* owner, uint32_t token, uint32_t chunk) const {
    return peers_.row_packet(owner, (kMaxPacketTokens << args_.column_shift) +
                                        (token * args_.chunks.size + chunk) * kDispatchChunkPackets);
  }

  [[nodiscard]] TF_DEVICE uint32_t posted_choices() const {
    return args_.offers.tokens() << args_.column_shift;
  }
  [[nodiscard]] TF_DEVICE uint32_t first_own_choice() const {
    return counts_.first_token(args_.rank) << args_.column_shift;
  }

  /// The blocks share out the ranks. Each choice carries this rank's limits too.
  TF_DEVICE void post_choices() const {
    const Routes::Raw raw = routes_.load(planner());
    const Packet packet{{routes_.id_of(raw) | layout_.token_room << 16U, raw.weight, layout_.layout_limit},
                        peers_.tag()};
    const uint32_t ranks = peers_.takers_of_rows();
    TF_ROLLED
    for (uint32_t rank = block(); rank < args_.ranks; rank += blocks()) {
      Packet* to = choice_packet(from_lane(peers_.base(), rank), first_own_choice() + planner());
      if (has_bit(ranks, rank) & (planner() < posted_choices())) ptx::store_packet(to, packet);
    }
  }

  /// A token crosses to a rank once, whatever the layout.
  TF_DEVICE void send_rows() const {
    TF_ROLLED
    for (uint32_t task = row_warp(); task < layout_.packet_tasks; task += kWarps * blocks()) {
      const RowTask own(args_, task, layout_.packet_fan_shift);
      // The upper half of a wide id is checked with the choices.
      const uint32_t id =
          ptx::load_word_if(lane() < args_.top_k, &layout_.ids.get<uint32_t>(own.token, lane()), ~0U);
      const Chunk contents = OwnChunk<kEncoding>::load(args_, own.token, own.chunk).convert(call_, own.chunk);
      const uint32_t rank = rank_of(args_, id < args_.experts ? id : 0);
      uint32_t ranks = __reduce_or_sync(kAllLanes, (id < args_.experts) & own.serves(rank) ? 1U << rank : 0) &
                       peers_.takers_of_rows();
      Packet* on_lane_rank =
          chunk_packets(peers_.base(), counts_.first_token(args_.rank) + own.token, own.chunk);
      TF_ROLLED
      for (; ranks != 0; ranks &= ranks - 1) {
        Packet* to = from_lane(on_lane_rank, first_lane_of(ranks)) + lane();
        contents.send(to, peers_.tag());
        if (lane() < layout_.chunk_scales)
          ptx::store_packet(to + kChunkPackets, {{contents.scale, 0, 0}, peers_.tag()});
      }
    }
  }

  /// Returns whether the thread objects to this way.
  [[nodiscard]] TF_DEVICE bool mark_choices() {
    bool objects = false;
    uint32_t index = thread();
    TF_ROLLED
    do {
      const uint32_t source = routes_.token_of(index) >> layout_.source_shift;
      const uint32_t token = routes_.token_of(index) - counts_.first_token(source);
      const bool leads = (token | routes_.column_of(index)) == 0;
      const auto expects = [&](Offers theirs) { return token < theirs.tokens(); };
      const auto got = peers_.receive(kSendsPackets, global_scale_bits<kEncoding>(call_), source, leads,
                                      choice_packet(args_.base, index), expects);
      const uint32_t* words = got.packet.word;
      objects |= !got.agrees | routes_.template mark<kByExpert>(
                                   index, expects(got.offers) ? words[0] & 0xFFFFU : Routes::kNoId, words[1]);
      if (leads) {
        // A masked rank has room for all, and gets nothing.
        state().limits[source] = {!expects(got.offers) ? kMaxPacketTokens
                                  : kByExpert          ? words[0] >> 16U
                                                       : words[2],
                                  words[2]};
        atomicMax(&state().max_tokens, got.offers.tokens());
      }
    } while (TF_RARELY((index += kLowLatencyThreads) < kMaxPacketTokens << args_.column_shift));
    return objects;
  }

  /// Of a token of any rank, with a lane for each column.
  [[nodiscard]] TF_DEVICE TokenDelivery<kByExpert> delivery_of(uint32_t index, uint32_t column,
                                                               uint32_t token_row) const {
    const uint32_t token = routes_.token_of(index);
    const uint32_t source = token >> layout_.source_shift;
    const Choice choice = routes_.choice(index);
    TokenDelivery<kByExpert> delivery{source, token - counts_.first_token(source), column, choice.weight,
                                      token_row};
    if ((column < args_.top_k) & choice.chosen() & (choice.rank() == args_.rank)) {
      delivery.local_expert = choice.expert() - args_.first_expert;
      if (kByExpert)
        delivery.expert_row = counts_.first_row(choice.expert(), args_.first_expert) +
                              counts_.before_token(token, choice.expert());
    }
    return delivery;
  }

  TF_DEVICE void receive_rows() {
    const uint64_t here = counts_.tokens(counts_.bin_of_rank(args_.rank));
    if (__popcll(here) * args_.chunks.size <= kRowWarps * blocks()) {
      receive_rows<1>(here, args_.chunks);
    } else {
      receive_rows<2>(here, layout_.chunk_pairs);
    }
  }

  /// A warp takes `kChunks` of a row at a time, which is one of its `parts`.
  template <uint32_t kChunks>
  TF_DEVICE void receive_rows(uint64_t here, const Extent& parts) {
    constexpr uint32_t kPackets = kDispatchChunkPackets / 32;
    // A lane has the rows up to two of the tokens.
    const uint32_t low = __popc(static_cast<uint32_t>(here) << (31 - lane()));
    const uint32_t high = __popcll(here << (31 - lane()));
    TF_ROLLED
    for (uint32_t task = row_warp(); parts.quotient(task) < __popcll(here); task += kRowWarps * blocks()) {
      const uint32_t row = parts.quotient(task);
      const uint32_t chunk = kChunks * parts.remainder(task);
      const uint32_t token =
          __popc(__ballot_sync(kAllLanes, low <= row)) + __popc(__ballot_sync(kAllLanes, high <= row));
      const Packet* from = ptx::settled(chunk_packets(args_.base, token, chunk) + lane());
      const auto wanted = [&](uint32_t i) {
        return (i < kPackets || chunk + 1 < args_.chunks.size) &
               (i % kPackets < 4 || lane() < layout_.chunk_scales);
      };
      Packet packets[kChunks * kPackets];
      peers_.await_all(
          packets, wanted, [&](uint32_t i) { return from + 32 * i; },
          [&](uint32_t /*i*/) { return token >> layout_.source_shift; });
      const uint32_t index = routes_.index_in(token);
      const TokenDelivery<kByExpert> delivery = delivery_of(index, lane(), row);
      for (uint32_t i = 0; i < kChunks; ++i) {
        const Packet* own = packets + i * kPackets;
        delivery.store_here(call_, Chunk::of(own, own[4].word[0]), chunk + i,
                            routes_.choice(index).owns_row());
      }
    }
  }

  TF_DEVICE void write_tables(const PlanWriter<kByExpert, MarkedCounts>& writer) const {
    const uint32_t route_jobs = (routes_.size() + 31) / 32;
    const uint32_t entry_jobs = kMaxPacketTokens << args_.column_shift >> 5U;
    writer.run(kTableWarps, route_jobs + entry_jobs, [&](uint32_t job) {
      if (job < route_jobs) {
        const uint32_t own = 32 * job + lane();
        const uint32_t index = first_own_choice() + lesser(own, routes_.size() - 1);
        const Choice choice = routes_.choice(index);
        const auto ordinal = [&](uint32_t bin) {
          return counts_.before_token(routes_.token_of(index), bin) - counts_.before(args_.rank, bin);
        };
        routes_.write_to_plan(call_, own, choice,
                              {ordinal(counts_.bin_of_rank(choice.rank())), ordinal(choice.expert())});
      } else {
        const uint32_t index = 32 * (job - route_jobs) + lane();
        const uint32_t row = counts_.before_token(routes_.token_of(index), counts_.bin_of_rank(args_.rank));
        delivery_of(index, routes_.column_of(index), row)
            .write_entries(args_, args_.base, call_.header.target, routes_.lanes_of_token());
      }
    });
  }

  const Call& call_;
  const LowLatency& args_;
  const LowLatencyDispatch& layout_;
  Handshake peers_;
  const Routes routes_;
  const Counts<MarkedCounts> counts_;
};

}  // namespace tokenferry::low_latency
