// The shared half of planning: every block turns all ranks' counts into the first row of each sender.
#pragma once

#include "algorithms/common/unused_rows.hpp"
#include "algorithms/low_latency/routes.cuh"

namespace tokenferry::low_latency {

/// Where a block keeps what each rank has posted, as in the body of a message. A masked rank's is zero.
class PostedCounts {
 public:
  TF_DEVICE explicit PostedCounts(const LowLatency& args) : args_(args) {}

  [[nodiscard]] TF_DEVICE uint32_t* body(uint32_t rank) const {
    return in_shared<uint32_t>(args_.dispatch.bodies_at) + 3 * args_.dispatch.body_packets.size * rank;
  }
  [[nodiscard]] TF_DEVICE Target& target(uint32_t rank) const {
    return *reinterpret_cast<Target*>(body(rank));
  }
  /// No sum of these overflows 16 bits.
  [[nodiscard]] TF_DEVICE std::uint16_t* of(uint32_t source) const {
    return reinterpret_cast<std::uint16_t*>(body(source) + 3 * kTargetPackets);
  }
  [[nodiscard]] TF_DEVICE uint32_t token_limit(uint32_t rank) const { return target(rank).token_limit; }
  [[nodiscard]] TF_DEVICE uint32_t row_limit(uint32_t rank) const { return target(rank).row_limit; }

  [[nodiscard]] TF_DEVICE bool lacks_room(uint32_t rank, uint32_t tokens) const {
    return (links()[rank] != nullptr) & (tokens > token_limit(rank));
  }

 protected:
  const LowLatency& args_;
};

/// For a receiver, which places the rows of all ranks. The caller fills in, for each source and one more,
/// what the ranks before it sent.
class RunningCounts : public PostedCounts {
 public:
  using PostedCounts::PostedCounts;

  /// What the ranks before `source` sent to a bin.
  [[nodiscard]] TF_DEVICE uint32_t before(uint32_t source, uint32_t bin) const { return of(source)[bin]; }
  [[nodiscard]] TF_DEVICE uint32_t sent(uint32_t source, uint32_t bin) const {
    return before(source + 1, bin) - before(source, bin);
  }
  [[nodiscard]] TF_DEVICE uint32_t total(uint32_t bin) const { return before(args_.ranks, bin); }
};

/// For a sender, which needs only the totals and its own places soon. Those are summed as packets arrive.
class SummedCounts : public PostedCounts {
 public:
  using PostedCounts::PostedCounts;

  /// Files packet `index` of a body.
  TF_DEVICE void add(uint32_t source, uint32_t index, const Packet& packet) const {
    for (uint32_t word = 0; word < 3; ++word) body(source)[3 * index + word] = packet.word[word];
    if (index < kTargetPackets) return;
    uint32_t* totals = sums() + 3 * (index - kTargetPackets);
    for (uint32_t word = 0; word < 3; ++word) {
      atomicAdd(totals + word, packet.word[word]);
      atomicAdd(totals + args_.dispatch.bins / 2 + word, source < args_.rank ? packet.word[word] : 0);
    }
  }

  [[nodiscard]] TF_DEVICE uint32_t before(uint32_t source, uint32_t bin) const {
    if (source == args_.rank) return total(args_.dispatch.bins + bin);
    uint32_t sum = 0;
    TF_BY_FOUR
    for (uint32_t earlier = 0; earlier < source; ++earlier) sum += sent(earlier, bin);
    return sum;
  }
  [[nodiscard]] TF_DEVICE uint32_t sent(uint32_t source, uint32_t bin) const { return of(source)[bin]; }
  [[nodiscard]] TF_DEVICE uint32_t total(uint32_t bin) const {
    return reinterpret_cast<const std::uint16_t*>(sums())[bin];
  }

 private:
  /// They take the place of one more word of each bitmap, and are cleared with those.
  [[nodiscard]] TF_DEVICE uint32_t* sums() const {
    return Routes::bitmaps() + args_.dispatch.bitmap_words * args_.dispatch.bins;
  }
};

/// The same counts, where Routes has marked the tokens of all ranks, 64 at most.
class MarkedCounts {
 public:
  TF_DEVICE explicit MarkedCounts(const LowLatency& args) : args_(args) {}

  [[nodiscard]] TF_DEVICE uint64_t tokens(uint32_t bin) const {
    return uint64_t{Routes::bitmaps()[args_.dispatch.bins + bin]} << 32U | Routes::bitmaps()[bin];
  }
  [[nodiscard]] TF_DEVICE uint32_t before_token(uint32_t token, uint32_t bin) const {
    return __popcll(tokens(bin) & ~(~uint64_t{0} << token));
  }
  [[nodiscard]] TF_DEVICE uint32_t first_token(uint32_t source) const {
    return source << args_.dispatch.source_shift;
  }

  [[nodiscard]] TF_DEVICE uint32_t before(uint32_t source, uint32_t bin) const {
    return before_token(first_token(source), bin);
  }
  [[nodiscard]] TF_DEVICE uint32_t sent(uint32_t source, uint32_t bin) const {
    const uint32_t word = Routes::bitmaps()[first_token(source) / 32 * args_.dispatch.bins + bin];
    return __popc(word >> first_token(source) % 32 << (32 - first_token(1)));
  }
  [[nodiscard]] TF_DEVICE uint32_t total(uint32_t bin) const { return __popcll(tokens(bin)); }
  [[nodiscard]] TF_DEVICE static uint32_t token_limit(uint32_t rank) { return state().limits[rank].tokens; }
  [[nodiscard]] TF_DEVICE static uint32_t row_limit(uint32_t rank) { return state().limits[rank].rows; }

 private:
  const LowLatency& args_;
};

/// Where rows go, from any kind of counts.
template <class Sent>
class Counts : public Sent {
 public:
  TF_DEVICE explicit Counts(const Call& call)
      : Sent(call.low_latency), call_(call), args_(call.low_latency) {}

  /// Whether the groups of a by-expert layout need `place_groups`. A stride has room if every rank's tokens
  /// fit its share.
  [[nodiscard]] TF_DEVICE bool needs_placing() const {
    return state().max_tokens * args_.ranks > args_.expert_stride;
  }

  /// Between two barriers, all threads place those groups. Returns whether the thread found one without room.
  [[nodiscard]] TF_DEVICE bool place_groups() const {
    bool overflows = false;
    TF_ROLLED
    for (uint32_t rank = warp(); rank < args_.ranks; rank += kWarps) {
      uint32_t end = 0;
      for_experts_of(rank, [&](uint32_t expert, bool real) {
        const uint32_t rows = real ? this->total(expert) : 0;
        const uint32_t first = Machine::running_sum_as(padded(rows), end);
        if (real) state().first_rows[expert] = first;
        overflows |= args_.expert_stride != 0
                         ? rows > args_.expert_stride
                         : (rows != 0) & (first + rows > this->row_limit(rank)) & (links()[rank] != nullptr);
      });
    }
    return overflows;
  }

  [[nodiscard]] TF_DEVICE uint32_t bin_of_rank(uint32_t rank) const { return args_.experts + rank; }
  [[nodiscard]] TF_DEVICE uint32_t token_base(uint32_t source, uint32_t rank) const {
    return this->before(source, bin_of_rank(rank));
  }

  // These need the by-expert layout. `first_expert` is that of the expert's rank.
  [[nodiscard]] TF_DEVICE uint32_t first_row(uint32_t expert, uint32_t first_expert) const {
    return args_.expert_stride != 0 ? (expert - first_expert) * args_.expert_stride
                                    : state().first_rows[expert];
  }
  [[nodiscard]] TF_DEVICE uint32_t expert_base(uint32_t source, uint32_t expert,
                                               uint32_t first_expert) const {
    return first_row(expert, first_expert) + this->before(source, expert);
  }

  /// The rows that an expert's group takes.
  [[nodiscard]] TF_DEVICE uint32_t padded(uint32_t rows) const {
    const int alignment = call_.header.fingerprint.alignment;
    return args_.expert_stride != 0 ? args_.expert_stride
                                    : call_.by_alignment.divide(rows + alignment - 1) * alignment;
  }

  [[nodiscard]] TF_DEVICE Gap gap_after(uint32_t local) const {
    const uint32_t first = first_row(args_.first_expert + local, args_.first_expert);
    const uint32_t rows = this->total(args_.first_expert + local);
    const int end = lesser<int>(first + padded(rows), call_.header.target.row_limit);
    return {lesser<int>(first + rows, end), end};
  }

  /// A warp calls `work(expert, real)` in all lanes, for all experts of a rank. A lane without one gets 0.
  template <class Work>
  TF_DEVICE void for_experts_of(uint32_t rank, Work work) const {
    const uint32_t first = first_expert_of(args_, rank);
    for_lanes(first_expert_of(args_, rank + 1) - first,
              [&](uint32_t local, bool real) { work(real ? first + local : 0, real); });
  }

 private:
  const Call& call_;
  const LowLatency& args_;
};

}  // namespace tokenferry::low_latency
