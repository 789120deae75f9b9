#include "net/network.hpp"

#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/cpu/machine.hpp"
#include "base/checks.hpp"
#include "base/environment.hpp"
#include "net/cards.hpp"
#include "net/delay.hpp"

namespace tokenferry::net {
namespace {

using namespace std::chrono_literals;
using protocol::kCallSlots;
using protocol::kStagingSlots;
using protocol::round_up;
using protocol::net::NetContext;
using std::chrono::steady_clock;

constexpr std::int64_t kPage = 4096;
// Larger rounds would fill the pipeline later and leave the cache, for no gain on the wire.
constexpr std::int64_t kMostRoundBytes = 2 << 20;
// How long a rank that restarts or leaves waits for a silent peer's proxy.
constexpr auto kAnswerTime = 5s;
constexpr auto kWatchersTime = 5s;
constexpr auto kLookInterval = 100ms;
constexpr auto kGreetingInterval = 10ms;
// One of UCX's segments. A card outruns the one core that would copy longer messages.
constexpr std::int64_t kMostEagerRdmaBytes = 8 << 10;

/// What a rank tells the others, ahead of its transport's address.
struct Contact {
  Endpoint watch;
  bool has_rdma;
  NetMemory memory;

  static Contact of(const std::string& address) {
    Contact contact{};
    address.copy(reinterpret_cast<char*>(&contact), sizeof(contact));
    return contact;
  }
};

std::optional<NetMemory> asked_memory() {
  const std::string asked = environment("TOKENFERRY_NET_MEMORY");
  if (asked.empty()) return {};
  Checker("Group", kCpu)
      .require(asked == "host" || asked == "mixed" || asked == "device", "TOKENFERRY_NET_MEMORY is '", asked,
               "'; expected 'mixed', 'host' or 'device'");
  return asked == "host" ? NetMemory::kHost : asked == "mixed" ? NetMemory::kMixed : NetMemory::kDevice;
}

std::int64_t ring_bytes(const NetContext& context) {
  return context.ring_size * std::int64_t{sizeof(protocol::net::Post)};
}

std::int64_t flag_bytes(std::int64_t ranks) {
  return round_up(kCallSlots * ranks * protocol::net::kSignals * std::int64_t{sizeof(protocol::net::Flag)},
                  kPage);
}

/// The first contents of the NetContext's part of the region.
std::vector<std::byte> region_image(const NetContext& context, const Nodes& nodes) {
  std::vector<std::byte> image(context.filled - context.progress);
  std::ranges::copy(std::as_bytes(std::span(nodes.node_of)), &image[context.node_of - context.progress]);
  std::ranges::copy(std::as_bytes(std::span(nodes.first_ranks)),
                    &image[context.first_ranks - context.progress]);
  return image;
}

}  // namespace

BufferedSizes BufferedSizes::within(std::int64_t budget, const Nodes& nodes) {
  const std::vector<int> sizes = nodes.sizes();
  const std::int64_t ranks = std::ssize(nodes.node_of);
  const std::int64_t share = budget / (ranks + 1);
  return {share * std::ranges::max(sizes), share * (ranks - std::ranges::min(sizes) + 1)};
}

NetLayout NetLayout::of(const Nodes& nodes, int rank, const protocol::Region& region, std::int64_t mail_bytes,
                        std::int64_t round_bytes, bool on_cpu) {
  const std::vector<int> sizes = nodes.sizes();
  const std::int64_t ranks = std::ssize(nodes.node_of);
  NetLayout layout;
  NetContext& context = layout.context;
  context.nodes = nodes.count();
  context.largest_node = std::ranges::max(sizes);
  context.outsiders = static_cast<int>(ranks) - std::ranges::min(sizes);
  context.node = nodes.node_of[rank];
  context.first = nodes.first_ranks[context.node];
  context.size = sizes[context.node];

  // A call has at most a few posts per peer outstanding.
  context.ring_size = std::bit_ceil(static_cast<std::uint32_t>(32 * ranks + 2048));
  context.header_bytes =
      round_up<std::int64_t>(std::int64_t{sizeof(protocol::Header)} + 4 * (kMaxExperts + ranks), 128);
  layout.control_bytes = ring_bytes(context) + flag_bytes(ranks) + kCallSlots * ranks * context.header_bytes;

  context.round_bytes = std::min(round_bytes, kMostRoundBytes);
  context.message_slot_bytes = mail_bytes / kCallSlots / 128 * 128;
  layout.box_bytes = kStagingSlots * region.staging_slot_bytes;

  std::int64_t end = region.bytes;
  const auto take = [&end](std::int64_t bytes, std::int64_t alignment = 256) {
    const std::int64_t begin = round_up(end, alignment);
    end = begin + bytes;
    return begin;
  };
  const std::int64_t tally_bytes =
      std::int64_t{sizeof(protocol::net::Tally)} * kStagingSlots * (1 + context.outsiders);
  context.progress = take(sizeof(protocol::net::Progress));
  context.node_of = take(4 * ranks);
  context.first_ranks = take(4 * std::ssize(nodes.first_ranks));
  context.filled = take(tally_bytes);
  context.held = take(tally_bytes);
  context.message_spans = take(std::int64_t{sizeof(protocol::net::MessageSpan)} * context.outsiders);
  context.message_starts = take(4 * (ranks + 1));
  if (on_cpu) context.boxes_in_region = take(layout.box_bytes, kPage);
  layout.region_bytes = end;
  return layout;
}

Network::Network(const GroupOptions& options, Backend& backend, const Mapping& mapping,
                 protocol::HostLink& host, const Nodes& nodes, const NetLayout& layout, Site site)
    : rank_(options.rank),
      on_cpu_(options.device == kCpu),
      backend_(backend),
      mapping_(mapping),
      host_(host),
      context_(layout.context),
      wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_) throw_errno("create an event descriptor");
  const std::optional<NetMemory> asked = asked_memory();
  site.needs_cuda = asked.value_or(NetMemory::kHost) != NetMemory::kHost;
  backend_.with_device(
      [&] { transport_ = delayed(open_ucx(options.size, options.ucx_library, site), chosen_delay()); });
  // The parts of one machine talk through shared memory.
  const bool has_network = !site.machine_split || std::ssize(site.gpus) != options.size;
  if (!transport_->has_rdma() && has_network) warning_ = unused_card_warning(rank_);
  watch_ = std::make_unique<PeerWatch>(rank_, options.size);
  choose_memory(asked);
  std::byte* base = mapping.base();
  if (!on_cpu_) boxes_ = allocate(layout.box_bytes).owner;
  const bool messages_on_device = !on_cpu_ && memory_ == NetMemory::kDevice;
  const std::int64_t mail_bytes = std::max(kCallSlots * context_.message_slot_bytes, kPage);
  message_buffer_ = messages_on_device ? allocate(mail_bytes).owner : backend_.allocate_host(mail_bytes);
  context_.message_buffer = static_cast<std::byte*>(message_buffer_.get());
  control_ = backend_.allocate_host(layout.control_bytes);
  auto* control = static_cast<std::byte*>(control_.get());
  const std::int64_t headers = ring_bytes(context_) + flag_bytes(options.size);
  std::memset(control, 0, headers);
  context_.ring = protocol::at<protocol::net::Post>(control, 0);
  context_.flags = protocol::at<protocol::net::Flag>(control, ring_bytes(context_));
  context_.headers = control + headers;
  context_.boxes = on_cpu_ ? base + context_.boxes_in_region : static_cast<std::byte*>(boxes_.get());
  context_.wake = wake_.get();
  backend_.span_nodes(context_, base + context_.progress, region_image(context_, nodes));

  setup_ = {rank_,
            std::vector<Token>(options.size),
            context_,
            &host_,
            {context_.headers, layout.control_bytes - headers},
            {context_.boxes, layout.box_bytes, setup_.boxes.on_device, setup_.boxes.rendezvous},
            {context_.message_buffer, mail_bytes, messages_on_device, true},
            [this] { return backend_.order_remote_writes(); },
            [this, base] {
              if (on_cpu_) cpu::Machine::ring(protocol::at<protocol::Control>(base, 0));
            }};
  if (transport_->has_rdma()) setup_.most_eager_bytes = kMostEagerRdmaBytes;
  enrol_areas();
}

void Network::enrol_areas() {
  const std::array areas{&setup_.headers, &setup_.boxes, &setup_.message_buffer};
  try {
    for (Area* area : areas) backend_.with_device([&] { transport_->enrol(*area); });
  } catch (const Error& error) {
    std::int64_t total = 0;
    for (const Area* area : areas) total += area->bytes;
    throw Error(error.code(), text(error.what(), ". Each rank of this group registers ",
                                   protocol::ceil_div<std::int64_t>(total, 1 << 20),
                                   " MiB in all, which staging_bytes and mailbox_bytes set"));
  }
}

Place Network::allocate(std::int64_t bytes) const {
  const Area& like = setup_.boxes;
  std::shared_ptr<void> memory =
      like.on_device ? mapping_.allocate_private(bytes) : backend_.allocate_host(bytes);
  return {
      {static_cast<std::byte*>(memory.get()), bytes, like.on_device, like.rendezvous}, 0, std::move(memory)};
}

bool Network::has_gpu_direct() const {
  if (!transport_->reaches_devices() || !transport_->has_rdma() || !backend_.accepts_rdma()) return false;
  const std::shared_ptr<void> sample = mapping_.allocate_private(kSegmentUnit);
  bool reached = false;
  backend_.with_device([&] {
    reached = transport_->cards_reach({static_cast<std::byte*>(sample.get()), kSegmentUnit, true});
  });
  return reached;
}

/// Without GPUDirect, UCX copies GPU memory with CUDA calls on the proxy's thread. Those need a lock that the
/// program holds while it loads a kernel or copies to pageable memory, and both of these wait for the kernel
/// that waits for the proxy. So kernels then use host memory, or else the program is held until each has
/// ended.
///
/// A CPU rank has no choice of memory, but sends the same messages as a GPU would.
void Network::choose_memory(std::optional<NetMemory> asked) {
  const bool direct = !on_cpu_ && asked != NetMemory::kHost && has_gpu_direct();
  memory_ = asked.value_or(direct ? NetMemory::kDevice : NetMemory::kHost);
  setup_.boxes.rendezvous = !on_cpu_ || memory_ != NetMemory::kHost;
  setup_.boxes.on_device = !on_cpu_ && memory_ != NetMemory::kHost;
  if (!setup_.boxes.on_device || direct) return;
  Checker("Group", kCpu)
      .require(transport_->reaches_devices(), "TOKENFERRY_NET_MEMORY is '",
               environment("TOKENFERRY_NET_MEMORY"),
               "', but this UCX cannot reach GPU memory; it needs CUDA support, and cuda_copy in UCX_TLS");
  staged_ = true;
}

std::string Network::address() const {
  const Contact contact{watch_->endpoint(), transport_->has_rdma(), memory_};
  return std::string(reinterpret_cast<const char*>(&contact), sizeof(contact)) + transport_->address();
}

Network::~Network() {
  if (::getpid() != process_) {
    // A forked child has no proxy, and must leave its parent's connections alone.
    if (thread_.joinable()) thread_.detach();
    std::ignore = proxy_.release();
    std::ignore = transport_.release();
    return;
  }
  if (!thread_.joinable()) return;
  stopping_ = true;
  ::eventfd_write(wake_.get(), 1);
  thread_.join();
}

void Network::connect(std::vector<std::string> addresses, std::vector<Token> secrets, bool cores_to_spare,
                      Deadline deadline) {
  setup_.secrets = std::move(secrets);
  std::map<int, Endpoint> watchers;
  for (int rank = 0; rank < std::ssize(addresses); ++rank) {
    const Contact contact = Contact::of(addresses[rank]);
    addresses[rank].erase(0, sizeof(contact));
    if (contact.memory == NetMemory::kDevice) setup_.most_eager_bytes = 0;
    if (context_.local(rank)) continue;
    watchers.emplace(rank, contact.watch);
    staged_ |= setup_.boxes.on_device && !contact.has_rdma;
  }
  watch_->start(watchers, setup_.secrets);
  start_proxy(cores_to_spare, [&] { join(addresses, deadline); });
  // UCX does not say which sockets it has opened.
  for (const auto& [socket, inode] : tcp_sockets()) {
    if (earlier_sockets_[socket] != inode) close_in_children(socket);
  }
}

void Network::start_proxy(bool cores_to_spare, const std::function<void()>& first) {
  // A kernel cannot wake the proxy, so a GPU's keeps watching across the gaps between calls.
  if (cores_to_spare) spin_ = on_cpu_ ? 50us : 200ms;
  if (staged_) backend_.make_launches_blocking();
  proxy_ = std::make_unique<Proxy>(*transport_, setup_);
  std::promise<void> started;
  std::future<void> outcome = started.get_future();
  thread_ = std::thread([this, &first, started = std::move(started)]() mutable {
    ::prctl(PR_SET_TIMERSLACK, 1000);  // The default of 50 us is longer than a nap.
    try {
      backend_.with_device([&] {
        first();
        started.set_value();
        serve_until([this] { return stopping_.load(); });
        leave();
      });
    } catch (const Error&) {
      started.set_exception(std::current_exception());
    }
  });
  outcome.get();
}

void Network::open(const Token& secret, std::int64_t incarnation, bool cores_to_spare) {
  setup_.secrets[rank_] = secret;
  setup_.incarnation = incarnation;
  if (memory_ == NetMemory::kDevice) setup_.most_eager_bytes = 0;
  watch_->expect(rank_, {}, secret, incarnation);
  start_proxy(cores_to_spare, [this] {
    describe(transport_->has_rdma() ? "UCX with RDMA" : "UCX without RDMA");
    for (int rank = 0; rank < std::ssize(setup_.secrets); ++rank) {
      if (!context_.local(rank)) proxy_->vacate(rank);
    }
  });
}

void Network::check_address(int rank, const std::string& address) const {
  const Contact contact = Contact::of(address);
  if (contact.memory == memory_ && contact.has_rdma == transport_->has_rdma()) return;
  throw Error(ErrorCode::kMismatch,
              text("[Group] ranks ", rank_, " and ", rank, " differ in RDMA or in where they keep ",
                   "rows for the network; give both the same UCX_TLS and TOKENFERRY_NET_MEMORY"));
}

void Network::expect(int rank, const std::string& address, const Token& secret, std::int64_t incarnation) {
  run_on_proxy(Task([&] {
    proxy_->vacate(rank);
    std::erase(departed_, rank);
    watch_->expect(rank, Contact::of(address).watch, secret, incarnation);
    next_look_ = steady_clock::now();
    greeting_until_ = next_look_ + kWatchersTime;
    try {
      transport_->connect(rank, address.substr(sizeof(Contact)));
      proxy_->expect(rank, secret, incarnation);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has died since it gave its address.
    }
  }));
}

bool Network::linked(int rank) {
  bool done = false;
  run_on_proxy(Task([&] {
    done =
        proxy_->greeted(rank) && (!watch_->unheard().contains(rank) || steady_clock::now() > greeting_until_);
  }));
  return done;
}

void Network::send_vote(const std::vector<int>& ranks, const protocol::Vote& vote) {
  run_on_proxy(Task([&] {
    for (const int rank : ranks) proxy_->send_vote(rank, vote);
  }));
}

void Network::restart() {
  run_on_proxy(Task([&] {
    const auto deadline = steady_clock::now() + kAnswerTime;
    proxy_->restart();
    serve_until([&] { return !proxy_->restarting() || steady_clock::now() > deadline; });
  }));
}

void Network::run_on_proxy(Task task) {
  const std::scoped_lock lock(task_mutex_);
  std::future<void> outcome = task.get_future();
  task_ = std::make_unique<Task>(std::move(task)).release();
  ::eventfd_write(wake_.get(), 1);
  outcome.get();
}

void Network::attach(std::uint32_t key, std::shared_ptr<Service> service) {
  services_.push_back(std::move(service));
  run_on_proxy(Task([this, key] {
    Area& area = services_.back()->area;
    if (area.bytes != 0) transport_->enrol(area);
    proxy_->attach(key, services_.back());
  }));
}

void Network::detach(std::uint32_t key) {
  if (::getpid() != process_) return;
  std::vector<std::shared_ptr<Service>> unused;
  run_on_proxy(Task([&] {
    proxy_->step();  // What calls have posted for it still goes out.
    proxy_->detach(key);
    // A service with a transfer in flight is left for a later turn.
    for (std::shared_ptr<Service>& service : services_) {
      if (service.use_count() != 1) continue;
      transport_->withdraw(service->area);
      unused.push_back(std::move(service));
    }
    std::erase(services_, nullptr);
  }));
}

Attachment::Attachment(const std::shared_ptr<Network>& network, std::uint32_t key,
                       std::shared_ptr<Service> service)
    : network_(network), key_(key) {
  network->attach(key, std::move(service));
}

Attachment::~Attachment() {
  if (const std::shared_ptr<Network> network = network_.lock()) network->detach(key_);
}

void Network::describe(const std::string& link) {
  description_ = link;
  constexpr std::array kPlaces{"; rows in pinned host memory",
                               "; rounds in GPU memory and small messages in pinned host memory",
                               "; rows in GPU memory"};
  if (!on_cpu_) description_ += kPlaces.at(static_cast<std::size_t>(memory_));
  if (staged_) description_ += ", which UCX copies through the host";
  description_ += spin_.count() != 0 ? "; the proxy spins" : "; the proxy naps";
}

void Network::join(const std::vector<std::string>& addresses, Deadline deadline) {
  for (int rank = 0; rank < std::ssize(addresses); ++rank) {
    if (!context_.local(rank)) transport_->connect(rank, addresses[rank]);
  }
  describe(transport_->describe(context_.outsider(0)));
  proxy_->tell_all(kJoined);
  serve_until([&] {
    return proxy_->stranger() < 0 || proxy_->lost(proxy_->stranger()) || steady_clock::now() > deadline;
  });
  const int stranger = proxy_->stranger();
  if (stranger < 0) return connect_watchers();
  const char* failure = transport_->failure(stranger);
  throw Error(ErrorCode::kSystem,
              text("[Group] rank ", rank_, " could not reach rank ", stranger, " through ", description_,
                   ": ", failure == nullptr ? "no answer" : failure, "; ", kUnreachableAdvice));
}

/// Rows need only UCX, so a group goes on where these connections do not get through.
void Network::connect_watchers() {
  const auto deadline = steady_clock::now() + kWatchersTime;
  while (!watch_->unheard().empty() && steady_clock::now() < deadline) {
    proxy_->step();
    heed_watch();
    std::this_thread::sleep_for(1ms);
  }
  watch_->stop_listening();
  if (watch_->unheard().empty()) return;
  warning_ =
      text("[Group] rank ", rank_, " at ", watch_->endpoint().name(), " has no TCP connection with rank ",
           *watch_->unheard().begin(),
           ", so either may take a minute to notice the other's death, and counts it for a quorum even then. "
           "Set TOKENFERRY_SOCKET_IFNAME to an interface that all nodes share, and check firewalls and "
           "`ulimit -n`");
}

/// A rank is lost one look after its connection ended, so that what it sent before is delivered first.
void Network::heed_watch() {
  for (const int rank : std::exchange(departed_, watch_->look())) {
    if (watch_->closed(rank)) protocol::mark_ended(host_, rank);
    if (transport_->has_rdma()) proxy_->fail(rank);  // UCX's other transports notice by themselves.
  }
}

void Network::leave() {
  const std::chrono::nanoseconds timeout(std::atomic_ref(host_.timeout_ns).load());
  // A service may have a large message on its way, or peers to serve.
  const auto deadline =
      steady_clock::now() +
      (services_.empty() ? std::min<std::chrono::nanoseconds>(kAnswerTime, timeout) : timeout);
  proxy_->step();  // The last call's posts come first.
  proxy_->tell_all(kLeaving);
  serve_until([&] { return proxy_->may_leave() || steady_clock::now() > deadline; });
  proxy_.reset();
  transport_.reset();
  watch_.reset();
}

template <class Done>
void Network::serve_until(Done done) {
  auto active = steady_clock::now();
  while (!done()) {
    if (task_.load() != nullptr) (*std::unique_ptr<Task>(task_.exchange(nullptr)))();
    const bool busy = proxy_->step();
    const auto now = steady_clock::now();
    const bool greets = now < greeting_until_ && !watch_->unheard().empty();
    if (now >= next_look_) {
      heed_watch();
      next_look_ = now + (greets && departed_.empty() ? kGreetingInterval : kLookInterval);
    }
    if (busy) active = now;
    if (busy || now - active < spin_) continue;
    if (setup_.boxes.on_device && proxy_->transferring() && now - active < 1s) {
      std::this_thread::yield();  // UCX would have CUDA wake it, through a callback that is slow.
      continue;
    }
    const auto nap = on_cpu_             ? (greets ? kGreetingInterval : kLookInterval)
                     : now - active < 1s ? 30us
                                         : 500us;
    transport_->sleep(wake_.get(), nap);
    eventfd_t unused = 0;
    ::eventfd_read(wake_.get(), &unused);
  }
}

}  // namespace tokenferry::net
