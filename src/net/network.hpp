// A rank's side of the network: its memory, its transport, and the thread that runs its proxy.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "base/forks.hpp"
#include "base/nodes.hpp"
#include "net/peer_watch.hpp"
#include "net/proxy.hpp"
#include "tokenferry/group.hpp"

namespace tokenferry::net {

/// The memory for small calls across nodes, over all slots.
struct BufferedSizes {
  std::int64_t mailbox_bytes;  // In the region, for the ranks of the node.
  std::int64_t mail_bytes;     // For the others.

  /// Each peer gets an equal share of `budget`, and so do the messages for the rank's own tokens.
  static BufferedSizes within(std::int64_t budget, const Nodes& nodes);
};

/// The sizes and offsets of a rank's NetContext. What it needs in the region follows the rest of it.
struct NetLayout {
  protocol::net::NetContext context{};
  std::int64_t region_bytes = 0;
  std::int64_t control_bytes = 0;  // Host memory for the ring, the flags and the headers.
  std::int64_t box_bytes = 0;

  static NetLayout of(const Nodes& nodes, int rank, const protocol::Region& region, std::int64_t mail_bytes,
                      std::int64_t round_bytes, bool on_cpu);
};

/// Where a GPU rank keeps the rows that cross the network. With kMixed, rounds lie on the GPU and the message
/// buffer on the host.
enum class NetMemory : std::uint8_t { kHost, kMixed, kDevice };

class Network;

/// Keeps a service attached. One that is still attached when the network closes stays to its end.
class Attachment {
 public:
  Attachment(const std::shared_ptr<Network>& network, std::uint32_t key, std::shared_ptr<Service> service);
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment();

 private:
  std::weak_ptr<Network> network_;
  std::uint32_t key_;
};

class Network {
 public:
  Network(const GroupOptions& options, Backend& backend, const Mapping& mapping, protocol::HostLink& host,
          const Nodes& nodes, const NetLayout& layout, Site site);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  /// Tells the peers that this rank has gone, and waits briefly until they have what it sent. While it serves
  /// a table, it waits until they have gone too, or the timeout has passed.
  ~Network();

  [[nodiscard]] std::string address() const;
  /// Starts the proxy, and waits until every rank of the other nodes has been heard from. Both lists have an
  /// entry per rank. The proxy spins while it waits only if `cores_to_spare`.
  void connect(std::vector<std::string> addresses, std::vector<Token> secrets, bool cores_to_spare,
               Deadline deadline);

  /// Starts the proxy of an elastic group, with every other slot free.
  void open(const Token& secret, std::int64_t incarnation, bool cores_to_spare);
  /// Throws unless the rank with this address uses the network as this one does.
  void check_address(int rank, const std::string& address) const;
  /// Starts to connect to a new process in the slot of `rank`, which no call may use any more.
  void expect(int rank, const std::string& address, const Token& secret, std::int64_t incarnation);
  /// Whether that is done.
  [[nodiscard]] bool linked(int rank);

  void send_vote(const std::vector<int>& ranks, const protocol::Vote& vote);
  /// See Proxy::restart. It waits for the answers, or the first of the next calls could be dropped too.
  void restart();

  /// A key for a service.
  [[nodiscard]] std::uint32_t new_key() { return ++last_key_; }
  /// Memory that calls and the network can both reach, of the same kind as the boxes.
  [[nodiscard]] Place allocate(std::int64_t bytes) const;

  [[nodiscard]] const protocol::net::NetContext& context() const { return context_; }
  [[nodiscard]] const Traffic& traffic() const { return proxy_->traffic(); }
  [[nodiscard]] const std::string& description() const { return description_; }
  /// What works worse than the hardware allows, or nothing. It is known once `connect` has returned.
  [[nodiscard]] const std::string& warning() const { return warning_; }

 private:
  friend Attachment;
  using Task = std::packaged_task<void()>;

  void attach(std::uint32_t key, std::shared_ptr<Service> service);
  void detach(std::uint32_t key);
  void run_on_proxy(Task task);
  [[nodiscard]] bool has_gpu_direct() const;
  void choose_memory(std::optional<NetMemory> asked);
  void enrol_areas();
  void connect_watchers();
  void heed_watch();
  /// Returns once the new thread has run `first`.
  void start_proxy(bool cores_to_spare, const std::function<void()>& first);
  void describe(const std::string& link);
  void join(const std::vector<std::string>& addresses, Deadline deadline);
  void leave();
  template <class Done>
  void serve_until(Done done);

  int rank_;
  bool on_cpu_;
  Backend& backend_;
  const Mapping& mapping_;
  protocol::HostLink& host_;
  protocol::net::NetContext context_;
  NetMemory memory_ = NetMemory::kHost;
  bool staged_ = false;  // Rows lie in GPU memory, and some leave it without GPUDirect.
  Proxy::Setup setup_{};
  std::shared_ptr<void> control_;
  std::shared_ptr<void> boxes_;
  std::shared_ptr<void> message_buffer_;
  // Freeing a device's memory waits for its kernels, so the proxy's thread must never hold the last
  // reference.
  std::vector<std::shared_ptr<Service>> services_;
  std::uint32_t last_key_ = 0;
  std::mutex task_mutex_;
  std::atomic<Task*> task_ = nullptr;
  Descriptor wake_;
  std::map<int, ino_t> earlier_sockets_ = tcp_sockets();
  std::unique_ptr<PeerWatch> watch_;
  std::vector<int> departed_;  // As the watch's last look found.
  Deadline next_look_;
  Deadline greeting_until_;  // The watch waits for a newcomer.
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Proxy> proxy_;
  std::string description_;
  std::string warning_;
  std::chrono::nanoseconds spin_{0};
  std::atomic<bool> stopping_ = false;
  int process_ = ::getpid();
  std::thread thread_;
};

}  // namespace tokenferry::net
