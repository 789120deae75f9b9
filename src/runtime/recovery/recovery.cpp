// Going on without ranks: masking, fencing them off, and bringing the survivors back into step.
#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "net/network.hpp"
#include "runtime/engine.hpp"
#include "runtime/recovery/agreement.hpp"

namespace tokenferry {
namespace {

using namespace std::chrono_literals;
using protocol::Control;
using protocol::Vote;
using std::chrono::steady_clock;

// What a rank that is running needs to leave once it has been masked, and a healthy call to end.
constexpr auto kGraceTime = 500ms;
// Ranks reach `mask` up to a timeout apart, and a short timeout must not cost a healthy one its place.
constexpr double kLeastFenceSeconds = 10;

template <class Word>
void write(Mapping& mapping, std::int64_t offset, Word word) {
  mapping.write({offset, sizeof(word)}, &word);
}

void write_mask(Mapping& mapping, const protocol::Region& region, int rank, std::int32_t word) {
  write(mapping, region.mask + rank * std::int64_t{sizeof(word)}, word);
}

/// Makes the replays of the region's own rank signal nobody, and fail.
void shut_out(Mapping& mapping, const protocol::Region& region, int rank) {
  write(mapping, offsetof(Control, evicted), std::uint32_t{1});
  write_mask(mapping, region, rank, protocol::kMaskedForGood);
}

std::int64_t read_epoch(const Mapping& mapping) {
  std::int64_t epoch = 0;
  mapping.read({offsetof(Control, epoch), sizeof(epoch)}, &epoch);
  return epoch;
}

void forget_late_ranks(protocol::HostLink& link) {
  for (std::uint32_t& late : link.late) std::atomic_ref(late).store(protocol::kOnTime);
}

}  // namespace

void Group::mask(int rank, Stream stream) { engine_->mask(rank, stream); }
std::vector<int> Group::masked() const { return engine_->masked(); }
Recovery Group::recover(std::int64_t step, Stream stream) { return engine_->recover(step, stream); }

std::vector<int> Engine::masked() {
  const std::scoped_lock lock(member_mutex_);
  memory.require_awake(Checker("masked", device));
  std::vector<std::int32_t> mask(ranks);
  member().mapping->read({region.mask, std::ssize(std::as_bytes(std::span(mask)))}, mask.data());
  std::vector<int> found;
  for (int peer = 0; peer < ranks; ++peer) {
    if (mask[peer] != 0 || (peer == rank && left_because_)) found.push_back(peer);
  }
  return found;
}

void Engine::mask(std::int64_t peer, Stream stream) {
  const std::scoped_lock lock(call_mutex_);
  const std::scoped_lock admission_lock(admission_mutex_);
  const Membership& joined = member();
  const Checker check("mask", device);
  memory.require_awake(check);
  check.range("rank", peer, 0, ranks - 1);
  check.require(peer != rank, "rank is ", peer, ", which is this rank; close the group to leave it");
  check.require(!joined.backend->capturing(stream), "the stream is being captured");
  joined.peers->catch_up();
  require_membership();
  // The blocks of a running call must agree on the mask, whatever its stream.
  wait_until([&] { return joined.backend->idle(stream) && joined.backend->idle(); });
  const auto masked_rank = static_cast<int>(peer);
  if (!joined.members->contains(masked_rank)) return;
  end_split_calls(masked_rank, stream);
  evict(joined, rank, masked_rank);
  write_mask(*joined.mapping, region, masked_rank, joined.members->mask()[masked_rank]);
  // It may have been ahead, and have left rows with the tags of the next calls.
  write(*joined.mapping, offsetof(Control, stale_packets_from),
        static_cast<std::uint32_t>(read_epoch(*joined.mapping) + 1 + protocol::kCallSlots));
  leave_on_error([&] {
    require_quorum(joined, rank, {masked_rank}, [this] { poll_agreement("mask"); });
    if (nodes.together(masked_rank, rank)) fence_with_node(masked_rank);
  });
  release_gone_after_drain();
}

/// Peers may have made their second halves already, so these must see the same mask. They fail at once where
/// `peer` has not sent.
void Engine::end_split_calls(int peer, Stream stream) {
  if (!queue.has_pending()) return;
  const Membership& joined = member();
  const bool was_present = presence_of(*joined.link, peer) == protocol::kPresent;
  mark_lost(*joined.link, peer);
  queue.complete_all();
  wait_until([&] { return joined.backend->idle(stream) && joined.backend->idle(); });
  std::uint32_t gone = protocol::kGone;
  // Fencing it off still waits for it.
  if (was_present && !joined.peers->on_other_machine(peer))
    std::atomic_ref(joined.link->lost[peer]).compare_exchange_strong(gone, protocol::kPresent);
}

void Engine::forget_faults(Stream stream) {
  const std::scoped_lock lock(call_mutex_);
  protocol::HostLink& link = *member().link;
  const Checker check("zero_", device);
  memory.require_awake(check);
  const bool capturing = member().backend->capturing(stream);
  check.require(!capturing || !member().network, "a reset across nodes cannot be captured in a graph");
  if (!capturing) end_calls(stream);
  if (member().network) member().network->restart();
  discard_failures();
  queue.forget_raised();
  forget_late_ranks(link);
}

std::vector<std::int32_t> Engine::mask_of_members() {
  const std::scoped_lock lock(member_mutex_);
  const Membership& joined = member();
  std::vector<std::int32_t> words = joined.members->mask();
  bool out = left_because_.has_value();
  for (int peer = 0; peer < ranks; ++peer)
    out |= joined.members->contains(peer) && presence_of(*joined.link, peer) == protocol::kHasMaskedUs;
  if (out) words[rank] = protocol::kMaskedForGood;
  return words;
}

/// Peers must be idle while this rank's memory is renewed. So the ranks of the node meet, unless `peer`
/// leaves by itself.
void Engine::fence_with_node(int peer) {
  const Membership& joined = member();
  const std::vector<int> absent = masked();
  std::vector<int> neighbours;
  for (int other = 0; other < ranks; ++other) {
    if (nodes.together(other, rank) && std::ranges::count(absent, other) == 0) neighbours.push_back(other);
  }
  Agreement agreement(joined, {rank, neighbours, -1 - peer, std::max(2 * timeout(), kLeastFenceSeconds),
                               [this] { poll_agreement("mask"); }});
  if (joined.peers->in_process(peer)) hold_back_thread(peer);
  const auto needless = [&] {
    return !joined.peers->connected(peer) || std::atomic_ref(joined.link->recovering).load() != 0;
  };
  const Deadline patience = steady_clock::now() + kGraceTime;
  wait_until([&] { return needless() || steady_clock::now() > patience; });
  if (needless()) return agreement.tell_others(Vote::kWithdraws, 0);

  joined.mapping->drain();
  const std::optional<Agreement::Decision> met = agreement.round(0, needless);
  if (!met) return;
  for (std::set<int> lost = met->lost;;) {
    fence();
    const Agreement::Decision after = agreement.round(0);
    if (std::exchange(lost, after.lost) == after.lost) break;
  }
  await_renewal("mask");
}

/// A thread shares this rank's addresses, so it can only be waited for. Its host then refuses its calls, and
/// its own mask keeps its replays to itself.
void Engine::hold_back_thread(int peer) {
  Peers& peers = *member().peers;
  const Deadline until = deadline(0.5);
  wait_until([&] { return !peers.inside_call(peer) || steady_clock::now() > until; });
  if (device != kCpu && !peers.gone(peer)) shut_out(peers.mapping(peer), region, peer);
}

/// Cuts off the processes that this rank has evicted. One that had not left may be stopped in the middle of
/// a write, so it keeps the old memory, and the others get a copy at the same addresses.
void Engine::fence() {
  const Membership& joined = member();
  bool any = false;
  for (int peer = 0; peer < ranks; ++peer)
    any |= !joined.members->contains(peer) && joined.peers->cut_off(peer);
  if (!any) return;
  // The network goes on using its boxes, which no rank of this node writes.
  const std::int64_t end =
      net_context && net_context->boxes_in_region != 0 ? net_context->boxes_in_region : fixed_bytes;
  // Staging holds nothing between calls.
  std::vector<std::byte> head(region.staging);
  std::vector<std::byte> tail(end - region.bytes);
  {
    const std::scoped_lock lock(member_mutex_);
    joined.mapping->read({0, region.staging}, head.data());
    if (!tail.empty()) joined.mapping->read({region.bytes, std::ssize(tail)}, tail.data());
    const auto segment = joined.mapping->create({0, end}, true);
    joined.mapping->write({0, region.staging}, head.data());
    if (!tail.empty()) joined.mapping->write({region.bytes, std::ssize(tail)}, tail.data());
    joined.peers->offer({0, end}, segment);
  }
  joined.arena->renew();
  renewed_ = true;
}

void Engine::await_renewal(const char* operation) {
  if (!std::exchange(renewed_, false)) return;
  const Membership& joined = member();
  const Range all{0, joined.arena->extent().end()};
  const Deadline until = deadline();
  wait_until([&] { return joined.peers->reaches(all) || steady_clock::now() > until; });
  if (joined.peers->reaches(all)) return;
  throw Error(ErrorCode::kSystem, text("[", operation, "] a rank did not map the memory of rank ", rank,
                                       "; run `tokenferry doctor`"));
}

Recovery Engine::recover(std::int64_t step, Stream stream) {
  const std::scoped_lock lock(call_mutex_);
  const std::scoped_lock admission_lock(admission_mutex_);
  const Membership& joined = member();
  const Checker check("recover", device);
  check.require(admitted_, "rank ", rank, " has not joined its group");
  memory.finish_waking(check);
  check.require(!joined.backend->capturing(stream), "the stream is being captured");
  joined.peers->catch_up();
  require_membership();
  Recovery recovery;
  leave_on_error([&] {
    end_calls(stream);
    recovery = regroup(step);
  });
  discard_failures();
  queue.forget_raised();
  joined.peers->release_gone(!joined.shared_blocks.empty());
  return recovery;
}

void Engine::end_calls(Stream stream) {
  queue.abandon_pending();
  const Deadline patience = std::min(steady_clock::now() + kGraceTime, deadline(0.25));
  wait_until([&] { return settled(stream) || steady_clock::now() > patience; });
  const std::atomic_ref interrupt(member().link->interrupt);
  interrupt = 1;
  wait_until([&] { return settled(stream); });
  interrupt = 0;
}

Recovery Engine::regroup(std::int64_t step) {
  const Membership& joined = member();
  Mapping& mapping = *joined.mapping;
  for (const int peer : masked()) {
    if (peer == rank) throw Error(ErrorCode::kMasked, text("[recover] rank ", rank, " has masked itself"));
    evict(joined, rank, peer);
  }
  std::vector<int> all(ranks);
  std::iota(all.begin(), all.end(), 0);
  std::erase_if(all, [&](int peer) { return joined.members->agreed_absent.contains(peer); });
  Agreement agreement(joined, {rank, all, ++recoveries_, timeout(), [this] { poll_agreement("recover"); }});
  agreement.tell_others(Vote::kRecovers, read_epoch(mapping));
  const std::int64_t least_step = agreement.round(step).least;

  // No survivor's kernel waits any more, so this ends, and it covers replays on other streams.
  mapping.drain();
  const Agreement::Decision idle = agreement.round(read_epoch(mapping));
  for (std::set<int> lost = idle.lost;;) {
    for (const int peer : lost) {
      if (joined.peers->in_process(peer)) hold_back_thread(peer);
    }
    fence();
    const std::set<int> newcomers = admission_ ? admission_->choose(agreement) : std::set<int>();
    // The earlier process in a newcomer's slot may have been ahead, and its flags must not pass for new ones.
    auto epoch = static_cast<std::uint64_t>(idle.most);
    for (int skipped = 0; !newcomers.empty() && skipped < 2 * protocol::kCallSlots; ++skipped)
      epoch = protocol::next_epoch(epoch);
    restart(static_cast<std::int64_t>(epoch));
    // Nobody makes a call until all have done that for the same ranks.
    const Agreement::Decision ready = agreement.round(queue.calls());
    if (std::exchange(lost, ready.lost) != ready.lost) continue;
    await_renewal("recover");
    queue.restart_after(ready.most);
    if (!newcomers.empty()) welcome(newcomers, static_cast<std::int64_t>(epoch), least_step);
    const std::set<int>& absent = joined.members->agreed_absent = joined.members->absent();
    return {{absent.begin(), absent.end()}, least_step};
  }
}

void Engine::write_members() {
  const std::vector<std::int32_t> words = member().members->mask();
  member().mapping->write({region.mask, std::ssize(std::as_bytes(std::span(words)))}, words.data());
}

/// Makes the next call the same on all survivors, and later than any flag that they have raised.
void Engine::restart(std::int64_t latest) {
  Mapping& mapping = *member().mapping;
  write_members();
  const std::vector<std::uint32_t> on_time(ranks);
  mapping.write({region.late, std::ssize(std::as_bytes(std::span(on_time)))}, on_time.data());
  forget_late_ranks(*member().link);
  // A lost rank may have been ahead, and the calls that this one skips may be those that wipe the packets.
  // The CPU reads none.
  const std::vector<std::byte> zeros(device == kCpu ? 0 : region.packet_bytes);
  if (!zeros.empty()) mapping.write({region.packets, std::ssize(zeros)}, zeros.data());
  write(mapping, offsetof(Control, epoch), latest);
  write(mapping, offsetof(Control, error_hash), std::uint32_t{0});
  write(mapping, offsetof(Control, raised_hash), std::uint32_t{0});
  write(mapping, offsetof(Control, raised_before), std::uint64_t{0});
}

void Engine::poll_agreement(const char* operation) {
  require_membership();
  if (interrupted_ && interrupted_())
    throw Error(ErrorCode::kInterrupted, text("[", operation, "] rank ", rank, " was interrupted"));
}

/// The others cannot tell how far this rank got, so to them it must be lost.
void Engine::leave_on_error(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    leave({ErrorCode::kMasked, text("rank ", rank, " has left the group: ", error.what()), rank});
    throw;
  }
}

void Engine::leave_if_evicted() {
  protocol::HostLink& link = *member().link;
  if (!link.votes->has_eviction.load(std::memory_order_relaxed) || memory.asleep()) return;
  link.votes->has_eviction = false;
  for (int peer = 0; peer < ranks; ++peer) {
    // The word of a rank that this one had evicted does not count.
    if (presence_of(link, peer) != protocol::kHasMaskedUs || !member().members->contains(peer)) continue;
    return leave({ErrorCode::kMasked,
                  text("rank ", rank, " was masked by rank ", peer,
                       ", and the group has gone on without it; close it, and exit or join again"),
                  rank});
  }
}

void Engine::require_membership() {
  leave_if_evicted();
  if (left_because_) throw Error(*left_because_);
}

/// Peers take the end of the connection to mean that this rank will never write to them again.
void Engine::leave(const Error& reason) {
  if (left_because_) return;
  const Membership& joined = member();
  {
    const std::scoped_lock lock(member_mutex_);
    left_because_ = reason;
  }
  queue.clear_pending();
  std::atomic_ref(joined.link->interrupt).store(1);
  try {
    const bool drains = joined.peers->any_in_other_processes();
    if (drains) joined.mapping->drain();
    shut_out(*joined.mapping, region, rank);
    if (drains) joined.mapping->drain();
    joined.peers->hang_up();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): peers then fence this rank off themselves.
  }
}

}  // namespace tokenferry
