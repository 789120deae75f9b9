#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "base/socket.hpp"

namespace tokenferry {

/// This rank's hold on the others: their memory, and word of their end. A thread maps the segments that
/// peers in other processes add, and notices when those processes go.
class Peers {
 public:
  struct Peer {
    std::shared_ptr<Mapping> mapping;
    std::int64_t capacity = 0;
    // A thread of this process, or this rank itself:
    std::shared_ptr<protocol::HostLink> link;
    // Another process:
    Socket socket;
    Descriptor process;
    std::int64_t mapped_here = 0;   // How much of its memory this rank has mapped.
    std::int64_t mapped_there = 0;  // How much of this rank's memory it has mapped.
    Descriptor table;               // The latest that it offered, until this rank takes it.
    std::int64_t table_serial = 0;
    bool refused = false;
    bool lost = false;
  };

  Peers(int rank, std::vector<Peer> peers);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  /// Tells the peers that this rank has gone.
  ~Peers();

  [[nodiscard]] bool any_in_other_processes() const { return static_cast<bool>(stop_); }
  [[nodiscard]] std::byte* base(int rank) const { return peers_[rank].mapping->base(); }
  [[nodiscard]] std::vector<std::byte*> bases() const;

  /// Offers a segment to every peer, and waits until they have answered or the deadline has passed.
  void publish(std::int64_t offset, std::int64_t bytes, const Descriptor& segment, Deadline deadline);
  /// How much of this rank's memory every live peer has mapped.
  [[nodiscard]] std::int64_t reachable() const { return reachable_.load(std::memory_order_acquire); }
  /// Waits until this rank has mapped the first `bytes` of every peer, and throws if it could not.
  void await_regions(std::int64_t bytes, Deadline deadline);

  /// Offers a table in host memory to the peers in other processes.
  void offer_table(std::int64_t serial, const Descriptor& table);
  /// Returns the table that `rank` offered under `serial`, or nothing if it has not come by the deadline.
  Descriptor take_table(int rank, std::int64_t serial, Deadline deadline);

  [[nodiscard]] bool in_process(int rank) const { return static_cast<bool>(peers_[rank].link); }
  /// Whether every rank of this process has reached call `ticket` on its host, or has gone.
  [[nodiscard]] bool threads_reached(std::int64_t ticket) const;

 private:
  void watch();
  void handle(int rank);
  void map_segment(Peer& peer, const Message& message, const Descriptor& segment);
  void lose(int rank);
  void update_reachable();

  int rank_;
  int process_ = ::getpid();
  std::vector<Peer> peers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string import_error_;
  std::atomic<std::int64_t> reachable_ = std::numeric_limits<std::int64_t>::max();
  Descriptor stop_;
  std::thread watcher_;
};

}  // namespace tokenferry
