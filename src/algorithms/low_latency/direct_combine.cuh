// A combine whose rows all lie in the arena: each token's rank reads them there.
#pragma once

#include "algorithms/low_latency/returns.cuh"
#include "algorithms/low_latency/sums.cuh"

namespace tokenferry::low_latency {

/// Returns false if the block must try the next way.
template <bool kByExpert, bool kPartialSums>
[[nodiscard]] TF_DEVICE bool combine_directly(const Call& call) {
  Returns<kByExpert> peers(call);
  const Terms terms(call, call.low_latency.combine.own_tokens);
  bool objects = false;
  if (warp() == 0) peers.prefetch_rows();
  if (warp() == kSignalWarp) {
    const auto [agrees, offers, ready] = peers.swap_ready(kReachable);
    state().sources[lane()] = {peers.base() + (uint64_t{ready.word[1]} << 32U | ready.word[0]),
                               ready.word[2]};
    objects = !agrees;
  }
  peers.failed |= terms.list<kByExpert, kPartialSums>([&] { return peers.epoch(); },
                                                      [](const Whereabouts& term) { return term.row; });
  if (TF_RARELY(!peers.agree(objects))) return peers.end_if_failed();

  Machine::let_next_start();
  sum_rows<kPartialSums>(call, terms);
  // Loading this again leaves the sums all registers.
  Handshake ending(call);
  // A rank may overwrite its rows once its kernel has ended, so it waits for their readers. Nobody objects
  // here, but a plain barrier would not wait for the epoch.
  ending.failed = !ending.agree(false);
  Exit exit(call);
  exit.count();
  if (thread() < 32) {
    ending.swap_flags(0, kCompletion);
  } else if (thread() < 64) {
    ending.check_peers_stayed();
  }
  terms.count_crossed_bytes();
  exit.finish(ending.epoch(), ending.failed);
  return true;
}

}  // namespace tokenferry::low_latency
