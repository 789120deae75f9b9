// The ways of a combine, in the order in which a rank tries them. All add the same terms in the same order.
#pragma once

#include "algorithms/low_latency/direct_combine.cuh"
#include "algorithms/low_latency/packet_combine.cuh"
#include "algorithms/low_latency/pushed_combine.cuh"
#include "algorithms/low_latency/split_combine.cuh"

namespace tokenferry::low_latency {

/// Returns false if the block falls back.
template <Half kHalf, bool kByExpert, bool kPartialSums, Offer kFirstWay>
[[nodiscard]] TF_DEVICE bool combine(const Call& call) {
  if constexpr (kHalf == kSend) {
    return return_to_mailboxes(call);
  } else if constexpr (kHalf == kReceive) {
    return sum_mailbox<kByExpert, kPartialSums>(call);
  } else {
    const auto tries = [&](Offer way) {
      return way == kFirstWay || (way > kFirstWay && call.low_latency.offers.has(way));
    };
    Machine::await_earlier_work(call);
    if (tries(kSendsPackets) && PacketCombine<kByExpert, kPartialSums>(call).run()) return true;
    release_earlier_work();
    return (tries(kReachable) && combine_directly<kByExpert, kPartialSums>(call)) ||
           (tries(kPushes) && PushedCombine<kByExpert, kPartialSums>(call).run());
  }
}

}  // namespace tokenferry::low_latency
