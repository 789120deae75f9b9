// Flags, and waits on them that always end and say why.
#pragma once

#include "comm/call.hpp"
#include "comm/error_history.hpp"

namespace tokenferry::protocol {

inline constexpr unsigned kStepBits = 28;

/// A flag holds the epoch of a call and a step within it. It is never cleared.
TF_SHARED uint64_t stamp(uint64_t epoch, uint32_t step = 0) { return epoch << kStepBits | step; }

/// True for the same call at the same step or a later one. Another call's flag never counts, so a peer that
/// gave up and went on is not mistaken for one that made progress.
TF_SHARED bool reached(uint64_t flag, uint64_t wanted) {
  return (flag ^ wanted) >> kStepBits == 0 && flag >= wanted;
}

/// Epochs start at 1 and wrap to 2^32, which keeps the order of slots and tags and never gives the fresh 0.
TF_SHARED uint64_t next_epoch(uint64_t epoch) {
  return epoch + 1 == 1ULL << (64 - kStepBits) ? 1ULL << 32U : epoch + 1;
}

TF_SHARED int64_t slot_of(uint64_t epoch) { return static_cast<int64_t>(epoch % kCallSlots); }

/// For a rank on another node, this is the caller's own base.
TF_SHARED std::byte* base_of(const Call& call, int rank) {
  return at<std::byte*>(call.base, call.region.bases)[rank];
}

TF_SHARED Control* control_of(std::byte* base) { return at<Control>(base, 0); }

TF_SHARED uint64_t* gave_up_flag(const Call& call, std::byte* owner, uint64_t epoch, int from) {
  return at<uint64_t>(owner, call.region.gave_up) + slot_of(epoch) * call.ranks + from;
}

TF_SHARED Message* message_of(const Call& call, std::byte* owner, uint64_t epoch, int from) {
  return at<Message>(owner, message_slot(call.region, call.ranks, epoch)) + from;
}

/// Counts rows that a dispatch has delivered.
template <class Machine>
TF_DEVICE void count_rows(const Call& call, int local_expert, int64_t rows) {
  Machine::accumulate(at<int64_t>(call.base, call.region.stats) + call.ranks + local_expert, rows);
}

/// One thread counts a call as it ends.
template <class Machine>
TF_DEVICE void count_call(const Call& call) {
  const auto operation = call.header.fingerprint.operation;
  if (call.half == kSend ||
      (operation != kDispatch && operation != kPlanAndDispatch && operation != kCombine))
    return;
  auto* totals = at<CallTotals>(call.base, call.region.calls);
  const int64_t tokens = call.header.tokens;
  Machine::accumulate(&totals->calls, int64_t{1});
  Machine::accumulate(&totals->bytes, tokens * call.row_bytes);
  Machine::accumulate(&totals->tokens[(call.header.flags & kStaged) != 0 ? 1 : 0], tokens);
}

/// Never 0, and differs between calls, so that the low-latency algorithm need not clear it.
TF_SHARED uint32_t failure_mark(uint64_t epoch) { return greater(tag_of(epoch), 1U); }

TF_SHARED uint64_t gave_up_stamp(uint64_t epoch, uint32_t code, uint32_t culprit) {
  return stamp(epoch, code << 16U | culprit);
}

TF_SHARED int32_t code_in(uint64_t gave_up) { return static_cast<int32_t>(gave_up >> 16U & 0xFFU); }

template <class Machine>
TF_DEVICE void tell_gave_up(const Call& call, uint64_t epoch, int rank, uint32_t code, uint32_t culprit) {
  std::byte* peer = base_of(call, rank);
  Machine::store_flag(gave_up_flag(call, peer, epoch, call.rank), gave_up_stamp(epoch, code, culprit));
  Machine::ring(control_of(peer));
}

template <class Machine>
TF_DEVICE void tell_host(Report& to, const Failure& failure) {
  if (Machine::load_acquire(&to.has_failure) != 0)
    return Machine::store_flag(&to.later_failures, Machine::load_relaxed(&to.later_failures) + 1);
  to.failure = failure;
  Machine::release_fence();
  Machine::store_flag(&to.has_failure, 1U);
}

/// The first thread to fail tells the host and, if peers may still wait for this rank, them too.
template <class Machine>
TF_DEVICE_COLD void report(const Call& call, Failure failure) {
  const uint32_t mark = failure_mark(failure.epoch);
  if (Machine::exchange(&control_of(call.base)->failed, mark) == mark) return;
  // The host has already told the user about a call that it rejected.
  if (call.header.status == kRejected) return;
  Machine::accumulate(&at<CallTotals>(call.base, call.region.calls)->failures, int64_t{1});
  failure.operation = call.header.fingerprint.operation;
  record_failure(call, failure);
  tell_host<Machine>(call.host->collectives, failure);
  if (failure.code > kAbandoned) return;
  const bool relayed = failure.code == kAbandoned;
  const auto code = static_cast<uint32_t>(relayed ? failure.topic : failure.code);
  const auto culprit = static_cast<uint32_t>(relayed ? failure.first : failure.peer);
  if (code == kEvicted) {
    // The others go on, so from here this rank signals nobody.
    control_of(call.base)->evicted = 1;
    at<int32_t>(call.base, call.region.mask)[call.rank] = kMaskedLate;
    return;
  }
  for (int rank = 0; rank < call.ranks; ++rank) {
    if (rank == call.rank || at<int32_t>(call.base, call.region.mask)[rank] != 0) continue;
    tell_gave_up<Machine>(call, failure.epoch, rank, code, culprit);
  }
}

/// Whether a peer's flag says that it gave up on the call of `epoch` or on a later one.
TF_SHARED bool leaves(uint64_t gave_up, uint64_t epoch) {
  // Flags are never cleared, so one far ahead is taken for one from before the epochs wrapped.
  constexpr uint64_t kHorizon = 1U << 16U;
  return gave_up != 0 && gave_up - stamp(epoch) < stamp(kHorizon);
}

/// The flag with which a peer gave up on this call, else on a later one, else 0. Either way it no longer
/// waits for this rank before it reuses its memory. `flag_for(epoch)` says where each flag lies.
template <class Machine, class FlagFor>
TF_DEVICE uint64_t first_word_of_leaving(uint64_t epoch, FlagFor flag_for) {
  uint64_t word = 0;
  for (int ahead = kCallSlots - 1; ahead >= 0; --ahead) {
    const uint64_t flag = Machine::load_relaxed(flag_for(epoch + ahead));
    if (leaves(flag, epoch)) word = flag;
  }
  return word;
}

/// From a rank on this node.
template <class Machine>
TF_DEVICE uint64_t word_of_leaving(const Call& call, uint64_t epoch, int peer) {
  return first_word_of_leaving<Machine>(epoch,
                                        [&](uint64_t of) { return gave_up_flag(call, call.base, of, peer); });
}

/// From a rank on another node.
template <class Machine>
TF_DEVICE uint64_t word_from_network(const Call& call, uint64_t epoch, int peer) {
  return first_word_of_leaving<Machine>(epoch,
                                        [&](uint64_t of) { return &call.host->gave_up[slot_of(of)][peer]; });
}

/// Reports the failure if `peer` has left this call.
template <class Machine>
TF_DEVICE bool peer_gave_up(const Call& call, uint64_t epoch, int peer, Phase phase) {
  uint64_t flag = word_of_leaving<Machine>(call, epoch, peer);
  if (flag == 0) flag = word_from_network<Machine>(call, epoch, peer);
  if (flag == 0) return false;
  const auto code = code_in(flag);
  report<Machine>(call, {epoch, kAbandoned, 0, phase, peer, code, static_cast<int64_t>(flag & 0xFFFFU), 0});
  return true;
}

/// `peer` was found to have left this call, whether or not it has said why.
template <class Machine>
TF_DEVICE_COLD void report_leaving(const Call& call, uint64_t epoch, int peer) {
  if (!peer_gave_up<Machine>(call, epoch, peer, kCompletion))
    report<Machine>(call, {epoch, kAbandoned, 0, kCompletion, peer, kTimedOut, call.rank, 0});
}

enum class Waited : std::uint8_t { kReached, kFailed, kSilent };

struct Wait {
  const uint64_t* flag;
  uint64_t wanted;
  int peer;
  Phase phase;
  bool tolerant;        // A late or dead peer gives kSilent instead of a failure.
  uint64_t since;       // When the deadline started, or 0 for now.
  bool tagged = false;  // `flag` is the second half of a Packet.
  bool counted = true;  // In the statistics. Where several threads wait for one peer, one counts.

  TF_SHARED static Wait for_packet(const Packet* packet, uint64_t epoch, int peer, Phase phase,
                                   uint64_t since = 0) {
    return {reinterpret_cast<const uint64_t*>(packet) + 1, stamp(epoch), peer, phase, false, since, true};
  }

  template <class Machine>
  [[nodiscard]] TF_DEVICE bool over() const {
    const uint64_t value = Machine::load_acquire(flag);
    return tagged ? value >> 32U == tag_of(wanted >> kStepBits) : reached(value, wanted);
  }
};

/// Reading host memory is slow on a GPU, so a wait looks for failure only this often.
inline constexpr uint64_t kPatienceNs = 1'000'000;

/// Calls queued behind a timeout that the host has not yet seen do not each wait in full.
template <class Machine>
TF_DEVICE uint64_t current_timeout(const HostLink& host, const Report& unseen) {
  const uint64_t timeout = Machine::load_acquire(&host.timeout_ns);
  const bool hurried = Machine::load_acquire(&unseen.has_failure) != 0 &&
                       Machine::load_relaxed(&unseen.failure.code) == kTimedOut;
  return hurried ? lesser(timeout, 10 * kPatienceNs) : timeout;
}

/// Returns a rank of this node whose loss dooms the handshake that `wait` belongs to, or -1. A thread waits
/// for one peer at a time, and that one may be merely late.
template <class Machine>
TF_DEVICE int lost_neighbour(const Call& call, const Wait& wait) {
  if (wait.phase != kHandshake || wait.tolerant || wait.peer == call.rank) return -1;
  const uint64_t epoch = wait.wanted >> kStepBits;
  const uint64_t* arrived = at<uint64_t>(call.base, call.region.arrived) + slot_of(epoch) * call.ranks;
  // A rank may rightly have left after it sent its messages, or after it heard from another node before we
  // did.
  const bool may_leave = call.header.fingerprint.mailbox != 0 || base_of(call, wait.peer) == call.base;
  TF_ROLLED
  for (int rank = 0; rank < call.ranks; ++rank) {
    if (base_of(call, rank) == call.base || at<int32_t>(call.base, call.region.mask)[rank] != 0) continue;
    if (Machine::load_acquire(&call.host->lost[rank]) == 0) continue;
    const Wait posted = wait.tagged ? Wait::for_packet(&message_of(call, call.base, epoch, rank)->header,
                                                       epoch, rank, kHandshake)
                                    : Wait{arrived + rank, stamp(epoch), rank, kHandshake, false, 0};
    if (!may_leave || !posted.over<Machine>()) return rank;
  }
  return -1;
}

/// Returns a rank that waits for this one in `recover`, or -1. A call that it has made may still end well,
/// and is given up only once it is `overdue`.
template <class Machine>
TF_DEVICE int recovering_peer(const Call& call, uint64_t epoch, bool overdue) {
  const int peer = static_cast<int>(Machine::load_acquire(&call.host->recovering)) - 1;
  if (peer < 0 || at<int32_t>(call.base, call.region.mask)[peer] != 0) return -1;
  return overdue || epoch > Machine::load_acquire(&call.host->recovers_after) ? peer : -1;
}

/// Whether some rank has masked `rank` for being late.
template <class Machine>
TF_DEVICE bool found_late(const Call& call, int rank) {
  return Machine::load_acquire(at<uint32_t>(call.base, call.region.late) + rank) != 0 ||
         // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the host admits at most kMaxRanks.
         Machine::load_acquire(&call.host->late[rank]) != kOnTime;
}

template <class Machine>
TF_DEVICE Waited wait_to_deadline(const Call& call, Wait wait, uint64_t start) {
  // A lost neighbour counts on its second sighting: by then a peer that signalled it has signalled us too.
  constexpr uint64_t kSurveyNs = 500 * kPatienceNs;
  bool sighted = false;
  Control* control = control_of(call.base);
  const uint64_t epoch = wait.wanted >> kStepBits;
  const uint64_t since = wait.since == 0 ? start : wait.since;
  for (uint64_t checked = start, surveyed = start;;) {
    const uint32_t bell = Machine::doorbell(control);
    if (wait.over<Machine>()) return Waited::kReached;
    const uint64_t now = Machine::now_ns();
    if (now - checked >= kPatienceNs) {
      checked = now;
      if (Machine::load_acquire(&control->failed) == failure_mark(epoch)) return Waited::kFailed;
      if (wait.tolerant && found_late<Machine>(call, wait.peer)) return Waited::kSilent;
      if (peer_gave_up<Machine>(call, epoch, wait.peer, wait.phase)) return Waited::kFailed;
      uint64_t timeout = current_timeout<Machine>(*call.host, call.host->collectives);
      if (call.planning.report_counts != 0)
        timeout = lesser(timeout, Machine::load_acquire(&call.host->counts_timeout_ns));
      // A wait for this rank's own blocks outlasts theirs for a peer, which names the real cause.
      const uint64_t limit = wait.peer == call.rank ? 2 * timeout + 100 * kPatienceNs : timeout;
      FailureCode code = now - since > limit ? kTimedOut : kNoFailure;
      if (now - surveyed >= kSurveyNs) {
        surveyed = now;
        const int lost = lost_neighbour<Machine>(call, wait);
        if (lost >= 0 && sighted) wait.peer = lost;
        sighted = lost >= 0;
      }
      const int recovering = recovering_peer<Machine>(call, epoch, now - since > timeout / 2);
      if (recovering >= 0) code = kRecovering;
      const uint32_t presence = Machine::load_acquire(&call.host->lost[wait.peer]);
      if (presence != kPresent) code = kLost;
      if (Machine::interrupted(call.host)) code = kInterrupted;
      if (call.header.status == kRejected && Machine::load_acquire(&call.host->closing) != 0)
        code = kInterrupted;
      if (code != kNoFailure) {
        // A peer may have signalled, or said why it will not, just before it left.
        if (wait.over<Machine>()) return Waited::kReached;
        if (wait.tolerant && code <= kLost && presence != kHasMaskedUs) return Waited::kSilent;
        if (!peer_gave_up<Machine>(call, epoch, wait.peer, wait.phase)) {
          const int culprit = code == kRecovering ? recovering : wait.peer;
          report<Machine>(call, {epoch, code, 0, wait.phase, culprit, 0, static_cast<int64_t>(timeout), 0});
        }
        return Waited::kFailed;
      }
    }
    Machine::pause(control, bell, now - start);
  }
}

/// Only a wait that has outlasted its spins is timed, so a call that nobody holds up pays nothing.
template <class Machine>
TF_DEVICE_COLD Waited wait_long(const Call& call, Wait wait) {
  if (wait.over<Machine>()) return Waited::kReached;
  const uint64_t start = Machine::now_ns();
  const Waited waited = wait_to_deadline<Machine>(call, wait, start);
  if (wait.phase == kHandshake && wait.counted && wait.peer != call.rank && Machine::keeps_time()) {
    Machine::accumulate(at<int64_t>(call.base, call.region.stats) + wait.peer,
                        static_cast<int64_t>(Machine::now_ns() - (wait.since == 0 ? start : wait.since)));
  }
  return waited;
}

/// Acquires what the signaller released.
template <class Machine>
TF_DEVICE Waited wait_for(const Call& call, const Wait& wait) {
  TF_ROLLED
  for (int spin = 0; spin < Machine::kSpins; ++spin) {
    if (wait.over<Machine>()) return Waited::kReached;
  }
  return wait_long<Machine>(call, wait);
}

}  // namespace tokenferry::protocol
