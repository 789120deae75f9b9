// What the ways of a combine that is not split share: the plan's segments, and the handshake.
#pragma once

#include "algorithms/common/expert_side.hpp"
#include "algorithms/low_latency/handshake.cuh"

namespace tokenferry::low_latency {

template <bool kByExpert>
class Returns : public Handshake {
 public:
  /// The most tokens of any rank, or more than any limit if the plan has no segments.
  [[nodiscard]] TF_DEVICE uint32_t most_tokens() const { return most_tokens_ - 1; }

  TF_DEVICE explicit Returns(const Call& whole)
      : Handshake(whole), most_tokens_(ptx::load_now(plan_word(args.combine.most_tokens_at))) {}

  [[nodiscard]] TF_DEVICE uint32_t segments_per_rank() const { return kByExpert ? args.local_experts : 1; }
  [[nodiscard]] TF_DEVICE const Segment* segments() const {
    return reinterpret_cast<const Segment*>(plan_word(args.returns.segments));
  }
  /// The rows that this rank holds, if its plan has segments.
  [[nodiscard]] TF_DEVICE uint32_t load_rows() const {
    return ptx::load_now(plan_word(args.combine.rows_at));
  }

  /// The signal warp calls this first in each way. Returns the plan's id.
  [[nodiscard]] TF_DEVICE uint32_t begin(Offer way) const {
    const uint32_t id = ptx::load_now(plan_word(args.combine.id_at));
    if (!posts_header(way)) return id;
    const uint32_t rows = load_rows();
    post_header(id, [&] {
      uint32_t offers = args.offers.bits;
      if (most_tokens() > args.combine.most_packet_tokens) offers &= ~uint32_t{kSendsPackets};
      if ((most_tokens() > args.combine.most_pushed_tokens) | (rows > kMaxReturns))
        offers &= ~uint32_t{kPushes};
      return id == 0 || (TF_RARELY(args.combine.may_lack_rows != 0) && lacks_rows_cold(call)) ? 0 : offers;
    });
    return id;
  }

  /// After `release_earlier_work`, the signal warp says where this rank's rows are, and that its staging area
  /// is free. It returns the same of its lane's rank.
  [[nodiscard]] TF_DEVICE Received swap_ready(Offer way) {
    const uint32_t id = begin(way);
    if (posts_ready()) {
      const int64_t offset = call.header.target.x;
      if (has_bit(linked(), lane()))
        ptx::store_packet(
            &message(base(), args.rank)->ready,
            {{static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32), args.x.row_step}, tag()});
    }
    prefetch_flags();
    const Received got = receive(way, id, lane(), true, &message(args.base, lane_rank())->ready,
                                 [](Offers /*theirs*/) { return true; });
    state().blocks[lane()] = got.offers.blocks();
    ptx::fence_acquire_sys();
    return got;
  }

  /// Memory would idle during the handshake, so a warp fetches the rows that are needed first.
  TF_DEVICE void prefetch_rows() const {
    constexpr uint32_t kEarlyRows = kByExpert ? 1 : 16;  // Of each segment.
    TF_ROLLED
    for (uint32_t index = lane() * blocks() + block(); index < kEarlyRows * args.ranks * segments_per_rank();
         index += 32 * blocks()) {
      const Segment segment = segments()[index / kEarlyRows];
      const uint32_t row = segment.row + index % kEarlyRows;
      if ((most_tokens_ != 0) & (index % kEarlyRows < segment.rows) & (row < args.combine.given_rows))
        ptx::prefetch_bytes(args.x.row(row), 16 * args.vectors, args.streams != 0);
    }
  }

 private:
  TF_DEVICE_COLD static bool lacks_rows_cold(const Call& call) { return lacks_rows(call); }

  [[nodiscard]] TF_DEVICE const uint32_t* plan_word(uint32_t index) const {
    return reinterpret_cast<const uint32_t*>(args.plan) + index;
  }

  uint32_t most_tokens_;
};

}  // namespace tokenferry::low_latency
