// Carries out the posts of this rank's calls, and those that arrive from other nodes.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <limits>
#include <list>
#include <map>
#include <vector>

#include "base/socket.hpp"
#include "comm/net/context.hpp"
#include "comm/votes.hpp"
#include "net/message_slots.hpp"
#include "net/service.hpp"
#include "net/transport.hpp"

namespace tokenferry::net {

/// What proxies tell each other beside the signals of calls.
enum Notice : std::uint8_t {
  kJoined = protocol::net::kSignals,
  kRestarted,
  kRestartSeen,  // It follows all that its sender's calls had posted.
  kLeaving,
  kLeavingSeen,
  kVote,
  kEvictionSeen,
  kGreeting,  // In an elastic group.
  kGreetingSeen,
};

/// The head of every message.
struct Envelope {
  Token secret;  // The receiver's, mixed with the sender's incarnation.
  std::uint64_t sequence;
  protocol::net::Put put;  // Its `peer` is the sender.
};

/// Totals since a proxy began, without its notices.
struct Traffic {
  std::atomic<std::int64_t> bytes = 0;  // Sent, like the next two.
  std::atomic<std::int64_t> messages = 0;
  std::atomic<std::int64_t> rounds = 0;        // One for a call's headers, and one for each round after them.
  std::atomic<std::int64_t> rendezvous = 0;    // Messages that were received in that way.
  std::atomic<std::int64_t> copied_bytes = 0;  // Of rows that came eagerly, which the proxy put in place.
};

/// A peer's messages take effect in the order in which it sent them, whatever order the network keeps. One
/// thread at a time may use a Proxy, apart from `traffic`.
class Proxy {
 public:
  struct Setup {
    int rank;
    std::vector<Token> secrets;  // One per rank.
    protocol::net::NetContext context;
    protocol::HostLink* host;
    Area headers;
    Area boxes;
    Area message_buffer;
    std::function<bool()>
        order_writes;  // Makes what landed in the boxes visible to calls; false if it cannot.
    std::function<void()> wake_calls;
    std::int64_t most_eager_bytes = std::numeric_limits<std::int64_t>::max();  // Of a payload.
    std::int64_t incarnation = 0;  // This rank's, in an elastic group.
  };

  Proxy(Transport& transport, Setup setup);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  /// Does what can be done now. Returns whether there was anything.
  bool step();
  void tell_all(Notice notice);
  /// Once a vote has evicted a rank, nothing of that rank's lands here any more.
  void send_vote(int rank, const protocol::Vote& vote);
  /// The epochs start from 1 again, while all ranks are idle. Nothing that has come so far counts, nor does
  /// anything from a peer's calls until that peer has answered.
  void restart();
  /// Whether a peer that is not lost has yet to answer.
  [[nodiscard]] bool restarting() const;
  /// Ends the link to `rank`, and all that is on its way.
  void vacate(int rank);
  /// Greets a new process in that slot, once the transport has connected to it.
  void expect(int rank, const Token& secret, std::int64_t incarnation);
  [[nodiscard]] bool greeted(int rank) const { return peers_[rank].joined; }
  /// The next step cuts the link to a rank that has gone.
  void fail(int rank) { peers_[rank].failed = true; }
  /// Messages for a key that has no service are dropped.
  void attach(std::uint32_t key, const std::shared_ptr<Service>& service);
  void detach(std::uint32_t key) { services_.erase(key); }

  /// A rank on another node that has not been heard from, or -1.
  [[nodiscard]] int stranger() const;
  /// Whether every peer has taken in all that preceded kLeaving and needs no more, or is gone.
  [[nodiscard]] bool may_leave() const;
  [[nodiscard]] bool transferring() const;
  [[nodiscard]] bool lost(int rank) const { return peers_[rank].lost; }
  [[nodiscard]] const Traffic& traffic() const { return traffic_; }

 private:
  using Put = protocol::net::Put;
  using Time = std::chrono::steady_clock::time_point;

  struct Incoming {
    Put put;
    Body body;
    Request request{};
    Place place{};
    Time started = Time::min();
    bool dropped = false;
  };

  struct Outgoing {
    int peer;
    Envelope envelope;
    std::shared_ptr<void> owner;
    Request request{};
    std::array<iovec, 3> parts{};
    Outgoing* header = nullptr;  // Of a payload: what leaves once the payload has been fetched.
    bool held = false;           // It is such a header.
  };

  struct Peer {
    std::int64_t incarnation = 0;
    std::uint64_t sent = 0;
    std::uint64_t started = 0;
    std::uint64_t header_epoch = 0;
    protocol::net::MessageSpan payload{};         // Where its latest lies.
    std::map<std::uint64_t, Incoming> announced;  // By sequence.
    std::deque<Incoming> landing;
    int unanswered_restarts = 0;
    bool joined = false;
    bool saw_us_leave = false;
    bool failed = false;  // Its link is to be cut.
    bool evicted = false;
    std::optional<Notice> answer;  // What the next step owes it.
    bool cut = false;
    bool lost = false;  // Cut, or it has left.
  };

  static std::uint64_t epoch_of(const Put& put);
  static bool is_header(const Put& put) {
    return put.to_service == 0 && put.signal == protocol::net::kHeader;
  }
  static bool is_payload(const Put& put) {
    return put.to_service == 0 && put.signal == protocol::net::kPayload;
  }
  /// Whether a message is of a call from before the epochs restarted.
  [[nodiscard]] bool is_stale(const Put& put) const {
    return put.to_service == 0 && put.signal < protocol::net::kSignals &&
           peers_[put.peer].unanswered_restarts != 0;
  }
  [[nodiscard]] Token secret_between(int sender, int receiver) const;
  [[nodiscard]] bool remote(int rank) const;
  [[nodiscard]] protocol::net::Flag& flag_of(std::int64_t slot, int from, int signal) const;
  bool take_posts();
  [[nodiscard]] Service* service_of(std::uint32_t key) const;
  [[nodiscard]] bool serves_peers() const;
  [[nodiscard]] Service::Send sender_for(const Service& service);
  void count_round(const Put& put);
  /// Queues the envelope of a message. Returns null if its link has failed.
  Outgoing* address(const Put& put, std::shared_ptr<void> owner);
  void send(const Put& put) { send(put, {setup_.boxes, put.from, nullptr}); }
  Outgoing* send(const Put& put, Place place);
  bool reap_sends();
  bool accept(std::span<const std::byte> head, Body body);
  void take_at_once(const Put& put);
  [[nodiscard]] bool in_range(const Put& put, const Body& body) const;
  bool may_start(const Peer& peer, const Put& put);
  bool deliver(int rank);
  void start(Incoming& message);
  void take_effect(const Put& put, const Place& place);
  void forget(int rank);
  void cut(int rank);
  void lose(int rank);

  // In proxy_headers.cpp.
  void send_header(const Put& put);
  void release_header(Outgoing& message, bool with_payload);
  [[nodiscard]] bool is_whole_header(const Put& put, const Body& body) const;
  [[nodiscard]] bool is_past(std::uint64_t epoch) const;
  /// Claims the slot for the call of `put`. Returns where its payload goes, if it has one that is wanted.
  std::optional<Place> place_payload(const Put& put);
  void unpack_header(Incoming& message);

  Transport& transport_;
  Setup setup_;
  std::vector<Peer> peers_;
  std::map<std::uint32_t, std::shared_ptr<Service>> services_;
  std::list<Outgoing> outgoing_;
  std::uint32_t taken_ = 0;
  std::uint64_t epoch_ = 0;          // Of this rank's latest call.
  std::uint64_t counted_round_ = 0;  // A stamp.
  MessageSlots message_slots_;
  Traffic traffic_;
};

}  // namespace tokenferry::net
