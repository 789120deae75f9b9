// The ways of a dispatch, in the order in which a rank tries them.
#pragma once

#include "algorithms/low_latency/direct_dispatch.cuh"
#include "algorithms/low_latency/packet_dispatch.cuh"
#include "algorithms/low_latency/split_dispatch.cuh"

namespace tokenferry::low_latency {

/// Not inlined, or its arguments would be fetched before all others.
TF_DEVICE_COLD inline bool is_void_cold(const Call& call) { return is_void<Machine>(call); }

/// Returns false if the block falls back. Only a whole call has a kernel for each layout.
template <Encoding kEncoding, Half kHalf, bool kByExpert>
[[nodiscard]] TF_DEVICE bool dispatch(const Call& call) {
  if constexpr (kHalf == kSend) {
    return send_to_mailbox<kEncoding>(call);
  } else if constexpr (kHalf == kReceive) {
    return receive_from_mailboxes(call);
  } else {
    const Offers offers = call.low_latency.offers;
    return (offers.has(kSendsPackets) && PacketDispatch<kEncoding, kByExpert>::run(call)) ||
           (offers.has(kReachable) && DirectDispatch<kEncoding, kByExpert>::run(call));
  }
}

}  // namespace tokenferry::low_latency
