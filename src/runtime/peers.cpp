#include "runtime/peers.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/checks.hpp"

namespace tokenferry {
namespace {

void mark_lost(protocol::HostLink& link, int rank) {
  std::atomic_ref(link.lost[rank]).store(1, std::memory_order_release);
}

}  // namespace

Peers::Peers(int rank, std::vector<Peer> peers) : rank_(rank), peers_(std::move(peers)) {
  if (std::ranges::none_of(peers_, [](const Peer& peer) { return static_cast<bool>(peer.socket); })) return;
  stop_ = Descriptor(::eventfd(0, EFD_CLOEXEC));
  if (!stop_) throw_errno("create an event descriptor");
  update_reachable();
  watcher_ = std::thread([this] { watch(); });
}

Peers::~Peers() {
  if (::getpid() != process_) {
    // A forked child has no watcher, and its exit says nothing about the rank.
    if (watcher_.joinable()) watcher_.detach();
    return;
  }
  if (watcher_.joinable()) {
    ::eventfd_write(stop_.get(), 1);
    watcher_.join();
  }
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    peers_[rank].socket.hang_up();
    if (rank != rank_ && peers_[rank].link) mark_lost(*peers_[rank].link, rank_);
  }
}

std::vector<std::byte*> Peers::bases() const {
  std::vector<std::byte*> bases;
  bases.reserve(peers_.size());
  for (const Peer& peer : peers_) bases.push_back(peer.mapping->base());
  return bases;
}

void Peers::publish(std::int64_t offset, std::int64_t bytes, const Descriptor& segment, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const auto listens = [](const Peer& peer) { return peer.socket && !peer.lost && !peer.refused; };
  for (Peer& peer : peers_) {
    if (listens(peer) && !peer.socket.send({Message::kSegment, offset, bytes}, segment)) peer.refused = true;
  }
  changed_.wait_until(lock, deadline, [&] {
    return std::ranges::none_of(
        peers_, [&](const Peer& peer) { return listens(peer) && peer.mapped_there < offset + bytes; });
  });
}

void Peers::await_regions(std::int64_t bytes, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const auto missing = [&] {
    return std::ranges::find_if(peers_,
                                [&](const Peer& peer) { return peer.socket && peer.mapped_here < bytes; });
  };
  changed_.wait_until(lock, deadline,
                      [&] { return !import_error_.empty() || missing() == peers_.end() || missing()->lost; });
  if (missing() == peers_.end()) return;
  throw Error(ErrorCode::kSystem, text("could not map the memory of rank ", missing() - peers_.begin(), ": ",
                                       import_error_.empty() ? "it did not arrive" : import_error_));
}

void Peers::offer_table(std::int64_t serial, const Descriptor& table) {
  const std::scoped_lock lock(mutex_);
  for (const Peer& peer : peers_) {
    // A peer that does not get it says so when it tries to take it.
    if (peer.socket && !peer.lost) std::ignore = peer.socket.send({Message::kTable, serial}, table);
  }
}

Descriptor Peers::take_table(int rank, std::int64_t serial, Deadline deadline) {
  std::unique_lock lock(mutex_);
  Peer& peer = peers_[rank];
  changed_.wait_until(lock, deadline, [&] { return peer.table_serial == serial || peer.lost; });
  if (peer.table_serial != serial) return {};
  peer.table_serial = 0;
  return std::move(peer.table);
}

bool Peers::threads_reached(std::int64_t ticket) const {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (in_process(rank) && std::atomic_ref(peers_[rank].link->host_calls).load() < ticket &&
        std::atomic_ref(peers_[rank_].link->lost[rank]).load() == 0) {
      return false;
    }
  }
  return true;
}

void Peers::watch() {
  // Each peer has its socket and, since forked children keep a socket open, its process.
  std::vector<pollfd> requests;
  for (const Peer& peer : peers_) {
    requests.push_back({peer.socket.number(), POLLIN, 0});
    requests.push_back({peer.process.get(), POLLIN, 0});
  }
  requests.push_back({stop_.get(), POLLIN, 0});
  while (requests.back().revents == 0) {
    if (::poll(requests.data(), requests.size(), -1) <= 0) continue;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      pollfd& socket = requests[std::size_t{2} * rank];
      pollfd& process = requests[std::size_t{2} * rank + 1];
      if (socket.revents != 0) {
        handle(rank);
      } else if (process.revents != 0) {
        lose(rank);
      }
      if (peers_[rank].lost) socket.fd = process.fd = -1;
    }
  }
}

void Peers::handle(int rank) {
  Peer& peer = peers_[rank];
  Message message;
  Descriptor segment;
  if (!peer.socket.receive(message, segment, {})) {
    lose(rank);
  } else if (message.kind == Message::kSegment) {
    map_segment(peer, message, segment);
  } else {
    const std::scoped_lock lock(mutex_);
    if (message.kind == Message::kMapped) peer.mapped_there = message.first;
    if (message.kind == Message::kTable) {
      peer.table_serial = message.first;
      peer.table = std::move(segment);
    }
    peer.refused |= message.kind == Message::kRefused;
    update_reachable();
  }
  changed_.notify_all();
}

void Peers::map_segment(Peer& peer, const Message& message, const Descriptor& segment) {
  const std::int64_t offset = message.first;
  const std::int64_t bytes = message.second;
  std::string error;
  if (!segment) {
    error = "no descriptor came with it (check `ulimit -n`)";
  } else if (offset != peer.mapped_here || bytes <= 0 || bytes > peer.capacity - offset) {
    error = text("its segment of ", bytes, " bytes at ", offset, " is out of order or range");
  } else {
    try {
      peer.mapping->import(offset, bytes, segment);
    } catch (const Error& failure) {
      error = failure.what();
    }
  }
  const std::scoped_lock lock(mutex_);
  if (error.empty()) {
    peer.mapped_here += bytes;
  } else {
    import_error_ = error;
  }
  // Without this answer the peer stages its calls, which is slower but right.
  std::ignore = peer.socket.send({error.empty() ? Message::kMapped : Message::kRefused, peer.mapped_here});
}

void Peers::lose(int rank) {
  mark_lost(*peers_[rank_].link, rank);
  const std::scoped_lock lock(mutex_);
  peers_[rank].lost = true;
  update_reachable();
  changed_.notify_all();
}

void Peers::update_reachable() {
  std::int64_t reachable = std::numeric_limits<std::int64_t>::max();
  for (const Peer& peer : peers_) {
    if (peer.socket && !peer.lost) reachable = std::min(reachable, peer.mapped_there);
  }
  reachable_.store(reachable, std::memory_order_release);
}

}  // namespace tokenferry
