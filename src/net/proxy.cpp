#include "net/proxy.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "comm/waiting.hpp"

namespace tokenferry::net {
namespace {

using namespace protocol::net;
using std::chrono::steady_clock;

// How long a masked peer's half-finished transfer may hold up those of a later call.
constexpr auto kStallTime = std::chrono::seconds(1);

bool in_round(const Put& put) {
  return put.to_service == 0 && put.signal >= kRequest && put.signal < kSignals;
}

/// Word of a failure overtakes what is still on its way, whose bytes a later call may be overwriting.
bool overtakes(const Put& put) {
  return put.to_service == 0 && (put.signal == kGaveUp || put.signal == kFoundLate || put.signal >= kVote);
}

template <class T>
void publish(T& word, T value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

}  // namespace

Proxy::Proxy(Transport& transport, Setup setup)
    : transport_(transport),
      setup_(std::move(setup)),
      peers_(setup_.secrets.size()),
      message_slots_(setup_.context.message_slot_bytes) {
  peers_[setup_.rank].incarnation = setup_.incarnation;
  transport_.listen([this](std::span<const std::byte> head, Body body) { return accept(head, body); });
}

Proxy::~Proxy() {
  transport_.listen(nullptr);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (remote(rank)) cut(rank);
  }
  for (Outgoing& message : outgoing_) transport_.abandon(message.request);
}

bool Proxy::remote(int rank) const {
  return rank >= 0 && rank < std::ssize(peers_) && !setup_.context.local(rank);
}

/// A process that has lost its slot may wake and send.
Token Proxy::secret_between(int sender, int receiver) const {
  const Token& secret = setup_.secrets[receiver];
  return {secret[0], secret[1] ^ static_cast<std::uint64_t>(peers_[sender].incarnation)};
}

void Proxy::vacate(int rank) {
  cut(rank);
  outgoing_.remove_if([&](Outgoing& message) {
    if (message.peer == rank) transport_.abandon(message.request);
    return message.peer == rank;
  });
}

/// The greeting of the side that is first is dropped, and that of the second is answered.
void Proxy::expect(int rank, const Token& secret, std::int64_t incarnation) {
  peers_[rank] = {};
  peers_[rank].incarnation = incarnation;
  setup_.secrets[rank] = secret;
  std::atomic_ref(setup_.host->lost[rank]).store(protocol::kPresent);
  send({rank, kGreeting, {}});
}

std::uint64_t Proxy::epoch_of(const Put& put) { return put.flag.stamp >> protocol::kStepBits; }

Flag& Proxy::flag_of(std::int64_t slot, int from, int signal) const {
  return *setup_.context.flag(slot, static_cast<int>(peers_.size()), from, signal);
}

void Proxy::attach(std::uint32_t key, const std::shared_ptr<Service>& service) {
  services_[key] = service;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank].cut) service->link_cut(rank);
  }
}

Service* Proxy::service_of(std::uint32_t key) const {
  const auto found = services_.find(key);
  return found == services_.end() ? nullptr : found->second.get();
}

bool Proxy::serves_peers() const {
  return std::ranges::any_of(services_, [](const auto& entry) { return entry.second->serves_peers(); });
}

Service::Send Proxy::sender_for(const Service& service) {
  return [this, after_leaving = service.serves_peers()](const Put& put, Place place) {
    if (remote(put.peer) && (after_leaving || !peers_[put.peer].lost)) send(put, std::move(place));
  };
}

bool Proxy::step() {
  bool busy = take_posts();
  busy |= transport_.progress();
  busy |= reap_sends();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!remote(rank) || peers_[rank].cut) continue;
    if (const std::optional<Notice> answer = std::exchange(peers_[rank].answer, {}))
      send({rank, *answer, {}});
    // What a peer sent before its link failed still counts.
    busy |= deliver(rank);
    if (!peers_[rank].failed && transport_.failure(rank) == nullptr) continue;
    cut(rank);
    busy = true;
  }
  return busy;
}

bool Proxy::take_posts() {
  const NetContext& context = setup_.context;
  const std::uint32_t before = taken_;
  while (true) {
    Post& post = context.ring[taken_ & (context.ring_size - 1)];
    const auto ahead =
        static_cast<std::int32_t>(std::atomic_ref(post.number).load(std::memory_order_acquire) - taken_);
    if (ahead <= 0) return taken_ != before;
    const Put put = post.put;
    ++taken_;
    // Calls went on failing while this thread stood still, and overwrote posts. No link is in order now.
    for (Peer& peer : ahead > 1 ? std::span(peers_) : std::span<Peer>()) peer.failed = true;
    if (Service* service = service_of(put.from_service)) {
      service->posted(put, sender_for(*service));
      setup_.wake_calls();
    }
    if (put.from_service != 0 || !remote(put.peer)) continue;
    count_round(put);
    if (is_header(put)) peers_[put.peer].header_epoch = epoch_ = epoch_of(put);
    if (peers_[put.peer].lost) continue;
    if (is_header(put)) {
      send_header(put);
    } else if (setup_.boxes.holds(put.from, put.bytes)) {
      send(put);
    }
  }
}

void Proxy::count_round(const Put& put) {
  if (overtakes(put) || protocol::reached(counted_round_, put.flag.stamp)) return;
  counted_round_ = put.flag.stamp;
  ++traffic_.rounds;
}

void Proxy::tell_all(Notice notice) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    // A peer that has left may still be serving this rank.
    if (remote(rank) && (!peers_[rank].lost || serves_peers())) send({rank, notice, {}});
  }
}

void Proxy::send_vote(int rank, const protocol::Vote& vote) {
  Peer& peer = peers_[rank];
  if (!peer.lost) send({rank, kVote, std::bit_cast<Flag>(vote)});
  if (vote.kind != protocol::Vote::kEvicts || peer.cut) return;
  // The link stays, so that the vote arrives, unless only cutting it stops a transfer.
  peer.evicted = true;
  for (const auto& [sequence, message] : peer.announced) transport_.drop(message.body);
  peer.announced.clear();
  peer.landing.empty() ? lose(rank) : cut(rank);
}

Proxy::Outgoing* Proxy::address(const Put& put, std::shared_ptr<void> owner) {
  Peer& peer = peers_[put.peer];
  if (peer.failed) return nullptr;
  const std::uint64_t sequence = overtakes(put) ? 0 : peer.sent++;
  Outgoing& message = outgoing_.emplace_back(
      Outgoing{put.peer, {secret_between(setup_.rank, put.peer), sequence, put}, std::move(owner)});
  message.envelope.put.peer = setup_.rank;
  traffic_.bytes += put.bytes + std::int64_t{sizeof(Envelope)};
  traffic_.messages += put.to_service != 0 || put.signal < kSignals ? 1 : 0;
  return &message;
}

Proxy::Outgoing* Proxy::send(const Put& put, Place place) {
  Outgoing* message = address(put, std::move(place.owner));
  if (message == nullptr) return nullptr;
  message->request = transport_.send(put.peer, std::as_bytes(std::span(&message->envelope, 1)), place.area,
                                     place.offset, put.bytes);
  return message;
}

bool Proxy::reap_sends() {
  return outgoing_.remove_if([this](Outgoing& message) {
    if (message.held) return false;
    const State state = transport_.poll(message.request);
    peers_[message.peer].failed |= state == State::kFailed;
    if (state != State::kRunning && message.header != nullptr) release_header(*message.header, false);
    return state != State::kRunning;
  }) != 0;
}

bool Proxy::accept(std::span<const std::byte> head, Body body) {
  Envelope envelope{};
  if (head.size() != sizeof(envelope)) return false;
  std::memcpy(&envelope, head.data(), sizeof(envelope));
  const Put& put = envelope.put;
  if (!remote(put.peer) || envelope.secret != secret_between(put.peer, setup_.rank) || peers_[put.peer].cut)
    return false;
  Peer& peer = peers_[put.peer];
  if (put.to_service == 0 && put.signal == kEvictionSeen) protocol::mark_ended(*setup_.host, put.peer);
  if (peer.evicted) return false;
  if (overtakes(put)) {
    take_at_once(put);
    return false;
  }
  const bool sound = in_range(put, body);
  traffic_.rendezvous += body.here || body.bytes == 0 ? 0 : 1;
  const bool kept = sound && envelope.sequence >= peer.started &&
                    peer.announced.emplace(envelope.sequence, Incoming{put, body}).second;
  peer.failed |= !kept;
  return kept;
}

void Proxy::take_at_once(const Put& put) {
  protocol::HostLink& host = *setup_.host;
  if (is_stale(put)) return;
  if (put.signal == kVote) {
    const auto vote = std::bit_cast<protocol::Vote>(put.flag);
    host.votes->deliver(put.peer, vote);
    if (vote.kind == protocol::Vote::kEvicts) peers_[put.peer].answer = kEvictionSeen;
  } else if (put.signal == kGreeting || put.signal == kGreetingSeen) {
    peers_[put.peer].joined = true;
    if (put.signal == kGreeting) peers_[put.peer].answer = kGreetingSeen;
  } else if (put.signal == kGaveUp) {
    publish(host.gave_up[protocol::slot_of(epoch_of(put))][put.peer], put.flag.stamp);
  } else if (put.signal == kFoundLate && put.flag.value < peers_.size()) {
    std::uint32_t expected = protocol::kOnTime;
    std::atomic_ref(host.late[put.flag.value]).compare_exchange_strong(expected, protocol::kLate);
    publish(host.has_suspects, 1U);
  }
  setup_.wake_calls();
}

/// A service checks its own messages before they land.
bool Proxy::in_range(const Put& put, const Body& body) const {
  if (is_header(put)) return is_whole_header(put, body);
  if (put.bytes != body.bytes) return false;
  if (is_payload(put)) return put.bytes == MessageSpan::of(put.flag.value).bytes();
  return put.to_service != 0 ||
         (put.signal >= 0 && put.signal <= kLeavingSeen && setup_.boxes.holds(put.to, put.bytes));
}

/// Messages of one call never overlap while they are in flight, but those of a call that failed may overlap
/// a later one's: their own sender's anywhere, and other senders' in the slots of the rounds and of the
/// message buffer.
bool Proxy::may_start(const Peer& peer, const Put& put) {
  if (!peer.landing.empty() && epoch_of(peer.landing.back().put) != epoch_of(put)) return false;
  const bool lands_in_buffer = is_payload(put) && !is_past(epoch_of(put));
  if (!lands_in_buffer && !(in_round(put) && epoch_of(put) == epoch_)) return true;
  const auto shares_slot = [&](const Put& other) {
    if (!lands_in_buffer) return in_round(other);
    return is_payload(other) && protocol::slot_of(epoch_of(other)) == protocol::slot_of(epoch_of(put));
  };
  bool clear = true;
  for (Peer& other : peers_) {
    for (const Incoming& message : other.landing) {
      if (!shares_slot(message.put) || epoch_of(message.put) == epoch_of(put)) continue;
      clear = false;
      other.failed |= other.header_epoch != epoch_ && steady_clock::now() - message.started > kStallTime;
    }
  }
  return clear;
}

bool Proxy::deliver(int rank) {
  Peer& peer = peers_[rank];
  for (bool busy = false;; busy = true) {
    if (!peer.landing.empty() && transport_.poll(peer.landing.front().request) != State::kRunning) {
      const Incoming message = peer.landing.front();
      const bool on_device = message.put.bytes != 0 && message.place.area.on_device;
      if (message.request.state == State::kFailed || (on_device && !setup_.order_writes())) {
        peer.failed = true;
        return true;
      }
      peer.landing.pop_front();
      if (!message.dropped) take_effect(message.put, message.place);
      continue;
    }
    const auto next = peer.announced.begin();
    if (next == peer.announced.end() || next->first != peer.started || !may_start(peer, next->second.put))
      return busy;
    Incoming& message = peer.landing.emplace_back(next->second);
    peer.announced.erase(next);
    ++peer.started;
    start(message);
  }
}

void Proxy::start(Incoming& message) {
  const Put& put = message.put;
  message.started = steady_clock::now();
  message.dropped = is_stale(put);
  if (message.dropped) return transport_.drop(message.body);
  if (is_header(put)) return unpack_header(message);
  std::optional<Place> place;
  if (is_payload(put)) {
    place = place_payload(put);
  } else if (Service* service = service_of(put.to_service)) {
    place = service->place_for(put);
    if (!place) message.request.state = State::kFailed;
  } else if (put.to_service == 0 && (!in_round(put) || epoch_of(put) == epoch_)) {
    // A peer sends rounds only after this rank's header, so those of another call are too late.
    place = {setup_.boxes, put.to, nullptr};
  }
  message.dropped = !place;
  if (!place) return transport_.drop(message.body);
  message.place = std::move(*place);
  traffic_.copied_bytes += message.body.here ? put.bytes : 0;
  message.request = transport_.receive(message.body, message.place.area, message.place.offset);
}

void Proxy::take_effect(const Put& put, const Place& place) {
  Peer& peer = peers_[put.peer];
  if (Service* service = service_of(put.to_service)) {
    peer.failed |= !service->landed(put, place, sender_for(*service));
    setup_.wake_calls();
  }
  if (put.to_service != 0 || is_stale(put)) return;
  peer.joined |= put.signal == kJoined;
  if (put.signal == kRestartSeen) --peer.unanswered_restarts;
  if (put.signal == kRestarted) {
    forget(put.peer);  // It may have given up a call after this rank restarted.
    take_posts();
    send({put.peer, kRestartSeen, {}});
  }
  peer.saw_us_leave |= put.signal == kLeavingSeen;
  if (put.signal == kLeaving) {
    send({put.peer, kLeavingSeen, {}});
    protocol::mark_ended(*setup_.host, put.peer);
    lose(put.peer);
  }
  if (put.signal >= kSignals || put.signal == kPayload) return;
  raise_flag(flag_of(protocol::slot_of(epoch_of(put)), put.peer, put.signal), put.flag);
  setup_.wake_calls();
}

void Proxy::restart() {
  take_posts();
  epoch_ = counted_round_ = 0;
  message_slots_ = MessageSlots(setup_.context.message_slot_bytes);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    peer.header_epoch = 0;
    if (!remote(rank)) continue;
    forget(rank);
    if (!peer.joined) continue;
    ++peer.unanswered_restarts;
    if (!peer.lost) send({rank, kRestarted, {}});
  }
}

bool Proxy::restarting() const {
  return std::ranges::any_of(peers_,
                             [](const Peer& peer) { return peer.unanswered_restarts != 0 && !peer.lost; });
}

void Proxy::forget(int rank) {
  for (int slot = 0; slot < protocol::kCallSlots; ++slot) {
    for (int signal = 0; signal < kSignals; ++signal)
      publish(flag_of(slot, rank, signal).stamp, std::uint64_t{0});
    publish(setup_.host->gave_up[slot][rank], std::uint64_t{0});
  }
}

void Proxy::cut(int rank) {
  Peer& peer = peers_[rank];
  peer.failed = peer.cut = true;
  for (const auto& [sequence, message] : peer.announced) transport_.drop(message.body);
  peer.announced.clear();
  transport_.cut(rank);
  for (Incoming& message : peer.landing) transport_.abandon(message.request);
  peer.landing.clear();
  for (const auto& [key, service] : services_) service->link_cut(rank);
  lose(rank);
}

void Proxy::lose(int rank) {
  peers_[rank].lost = true;
  protocol::mark_lost(*setup_.host, rank);
  setup_.wake_calls();
}

int Proxy::stranger() const {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (remote(rank) && !peers_[rank].joined) return rank;
  }
  return -1;
}

bool Proxy::may_leave() const {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (remote(rank) && peers_[rank].joined && !peers_[rank].lost &&
        (!peers_[rank].saw_us_leave || serves_peers()))
      return false;
  }
  return true;
}

bool Proxy::transferring() const {
  return !outgoing_.empty() ||
         std::ranges::any_of(peers_, [](const Peer& peer) { return !peer.landing.empty(); });
}

}  // namespace tokenferry::net
