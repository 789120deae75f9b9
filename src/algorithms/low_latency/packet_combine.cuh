// The combine of the smallest batches: rows go back as packets, in one trip and with no fence.
#pragma once

#include "algorithms/low_latency/chunk.cuh"
#include "algorithms/low_latency/returns.cuh"
#include "algorithms/low_latency/sums.cuh"

namespace tokenferry::low_latency {

template <bool kByExpert, bool kPartialSums>
class PacketCombine {
 public:
  TF_DEVICE explicit PacketCombine(const Call& call)
      : call_(call), args_(call.low_latency), layout_(args_.combine), peers_(call), terms_(call, 0) {}

  /// Returns false if the block must try the next way.
  [[nodiscard]] TF_DEVICE bool run() {
    const uint32_t id = warp() == kSignalWarp ? peers_.begin(kSendsPackets) : 0;
    peers_.failed = terms_.list<kByExpert, kPartialSums>(
        [&] { return peers_.epoch(); },
        [&](const Whereabouts& term) { return stays(term.route.rank) ? term.row : term.cell; });
    bool objects = false;
    if (warp() != kSignalWarp) {
      send_rows();
    } else {
      const Packet* header = &peers_.message(args_.base, peers_.lane_rank())->header;
      objects =
          !peers_.receive(kSendsPackets, id, lane(), true, header, [](Offers /*theirs*/) { return false; })
               .agrees;
    }
    // Polls start only now, since one that comes early fetches its line from memory for nothing.
    if (TF_RARELY(!peers_.agree(objects))) return peers_.end_if_failed();

    Machine::let_next_start();
    Exit exit(call_);
    exit.count();
    if (has_many_sums()) {
      sum_packets<2>();
    } else {
      sum_packets<1>();
    }
    terms_.count_crossed_bytes();
    exit.finish(peers_.epoch(), peers_.failed);
    return true;
  }

 private:
  [[nodiscard]] TF_DEVICE Packet* in_cell(Packet* first, uint32_t cell) const {
    return advanced(first, cell, args_.chunks.size * kChunkPackets * sizeof(Packet));
  }

  [[nodiscard]] TF_DEVICE bool has_many_sums() const {
    return layout_.quarter_chunks.size * args_.tokens > kWarps * blocks();
  }

  /// Where bytes set the pace, a token's one row on its own rank is read in place.
  [[nodiscard]] TF_DEVICE bool stays(uint32_t rank) const {
    return !kByExpert & has_many_sums() & (rank == args_.rank);
  }

  /// A warp sends every `chunk_sets`th chunk of a row. By token a row's number is known at once, so it loads
  /// in the same trip as the segments that say where it goes.
  TF_DEVICE void send_rows() const {
    const Extent& sets = layout_.chunk_sets;
    TF_ROLLED
    for (uint32_t task = row_warp(); sets.quotient(task) < layout_.most_packet_rows;
         task += kSignalWarp * blocks()) {
      const uint32_t index = sets.quotient(task);
      // The first sets can have a chunk more, so the blocks take turns with them.
      const uint32_t set = sets.remainder(task + index / 4);
      const auto chunk = [&](uint32_t i) { return set + i * sets.size; };
      const Segment first = peers_.segments()[peers_.lane_rank() * peers_.segments_per_rank()];
      const uint32_t rows = peers_.load_rows();
      Chunk chunks[kChunksInFlight];
      const auto load = [&](uint32_t row) {
        for (uint32_t i = 0; i < kChunksInFlight; ++i)
          chunks[i] = Chunk::load_vectors(args_, args_.x.row(row), chunk(i));
      };
      if (!kByExpert) load(index);
      // The last rank that starts at or before the row has it.
      const uint32_t source =
          __popc(__ballot_sync(kAllLanes, (lane() < args_.ranks) & (first.first <= index))) - 1;
      Packet* on_lane_rank = in_cell(peers_.row_packet(peers_.base(), 0), first.cell + index - first.first);
      Packet* to = ptx::settled(from_lane(on_lane_rank, source % 32) + lane());
      if ((index >= rows) | (peers_.most_tokens() > layout_.most_packet_tokens)) return;
      bool sends = has_bit(peers_.takers_of_rows(), source) & !stays(source);
      if (kByExpert) {
        const uint32_t row = find_row(peers_.segments() + source * args_.local_experts, index);
        sends &= row < layout_.given_rows;
        load(sends ? row : 0);
      }
      for (uint32_t i = 0; i < kChunksInFlight; ++i) {
        if (sends & (chunk(i) < args_.chunks.size))
          chunks[i].send(to + chunk(i) * kChunkPackets, peers_.tag());
      }
      if (sets.quotient(task + kSignalWarp * blocks()) >= rows) return;
    }
  }

  /// A warp finds the row with an index among the segments of one rank.
  [[nodiscard]] TF_DEVICE uint32_t find_row(const Segment* of_rank, uint32_t index) const {
    uint32_t row = 0;
    for_lanes(args_.local_experts, [&](uint32_t local, bool real) {
      const Segment segment = of_rank[real ? local : 0];
      row |= __reduce_or_sync(
          kAllLanes, real & (index - segment.first < segment.rows) ? segment.row + index - segment.first : 0);
    });
    return row;
  }

  /// A warp takes `kQuarters` of a chunk of a token at a time. Of each, a lane has a packet of each term,
  /// which holds one word of each of three vectors.
  template <uint32_t kQuarters>
  TF_DEVICE void sum_packets() {
    using Share = cuda::Words<3 * kQuarters>;
    const Extent& quarters = layout_.quarter_chunks;
    TF_ROLLED
    for (uint32_t task = kQuarters * row_warp(); quarters.quotient(task) < args_.tokens;
         task += kQuarters * kWarps * blocks()) {
      const uint32_t token = quarters.quotient(task);
      const uint32_t chunk = quarters.remainder(task) / 4;
      const uint32_t within = quarters.remainder(task) % 4 * 8 + lane() % 8;
      const auto vector_of = [&](uint32_t i) {
        return chunk * kChunkVectors + within + i / 3 * 8 + i % 3 * 32;
      };
      const auto word_of = [&](std::byte* row, uint32_t i) {
        return reinterpret_cast<uint32_t*>(row) + (4 * vector_of(0) + lane() / 8) +
               (i / 3 * 32 + i % 3 * 128);
      };
      const auto load = [&](std::byte* row, bool wanted = true) {
        Share words{};
        for (uint32_t i = 0; i < 3 * kQuarters; ++i)
          words.word[i] = ptx::load_word_if(wanted & (vector_of(i) < args_.vectors), word_of(row, i));
        return words;
      };
      TokenSum<3 * kQuarters, kPartialSums> sum;
      sum.add_biases(call_, token, load);
      Packet* first =
          ptx::settled(peers_.row_packet(args_.base, chunk * kChunkPackets + lane() / 8 * 32 + within));
      for_batches(terms_, token, [&](const ListedTerm* batch) {
        constexpr bool kOwnRowStays = !kByExpert && kQuarters > 1;
        const auto stayed = [&](uint32_t term) { return kOwnRowStays & (batch[term].rank == args_.rank); };
        Share own{};
        if constexpr (kOwnRowStays) {
          const uint32_t end =
              __reduce_max_sync(kAllLanes, stayed(lane() % 8) ? batch[lane() % 8].index + 1 : 0);
          own = load(args_.x.row(end - 1), end != 0);
        }
        const Packet* places[kTermsInFlight];
        for (uint32_t term = 0; term < kTermsInFlight; ++term)
          places[term] = ptx::settled(in_cell(first, batch[term].index));
        Packet packets[kQuarters * kTermsInFlight];
        peers_.await_all(
            packets, [&](uint32_t i) { return batch[i / kQuarters].present() & !stayed(i / kQuarters); },
            [&](uint32_t i) { return places[i / kQuarters] + i % kQuarters * 8; },
            [&](uint32_t i) { return batch[i / kQuarters].rank; });
        for (uint32_t term = 0; term < kTermsInFlight; ++term) {
          Share words;
          for (uint32_t i = 0; i < 3 * kQuarters; ++i)
            words.word[i] = stayed(term) ? own.word[i] : packets[kQuarters * term + i / 3].word[i % 3];
          sum.add_term(words, batch[term]);
        }
      });
      const Share rounded = sum.rounded();
      for (uint32_t i = 0; i < 3 * kQuarters; ++i)
        ptx::store_word_if(vector_of(i) < args_.vectors, word_of(layout_.out.row(token), i), rounded.word[i]);
    }
  }

  const Call& call_;
  const LowLatency& args_;
  const LowLatencyCombine& layout_;
  Returns<kByExpert> peers_;
  const Terms terms_;
};

}  // namespace tokenferry::low_latency
