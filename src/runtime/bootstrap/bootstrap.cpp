#include "runtime/bootstrap/bootstrap.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <sstream>
#include <utility>

#include "base/checks.hpp"
#include "base/cores.hpp"
#include "base/endpoint.hpp"
#include "base/environment.hpp"
#include "base/gpu_links.hpp"
#include "comm/version.hpp"
#include "net/network.hpp"
#include "runtime/bootstrap/domains.hpp"
#include "runtime/bootstrap/step.hpp"

namespace tokenferry {
namespace {

using protocol::round_up;
using std::chrono::steady_clock;

constexpr auto kJoinTime = std::chrono::seconds(60);
constexpr auto kCallTime = std::chrono::seconds(10);

/// What a rank tells the others about itself.
struct Card {
  std::int64_t version;  // It stays the first in every version.
  std::int64_t call_bytes;
  Cores cores;
  std::size_t island;
  Token process;
  Token name;  // Of its socket, and of its entry among the ranks of its process.
  Token secret;
  Token network_secret;  // Apart, since it crosses the network in every message.
  int device;
  DeviceInfo info;
  Settings settings;
  std::int64_t arena_bytes;
  int rank;
  int ranks;

  /// Throws unless `bytes`, which come from `rank`, start with a card of this version.
  static Card of(const std::string& bytes, int rank) {
    Card card{};
    if (bytes.size() >= sizeof(Card)) std::memcpy(&card, bytes.data(), sizeof(Card));
    if (card.version == protocol::kProtocolVersion && card.call_bytes == sizeof(protocol::Call)) return card;
    throw Error(ErrorCode::kMismatch,
                text("[Group] rank ", rank, " runs another version of Tokenferry than this rank, ",
                     "whose protocol is version ", protocol::kProtocolVersion));
  }

  void require_same(const Card& other) const {
    if ((other.device == kCpu) != (device == kCpu)) {
      throw Error(ErrorCode::kMismatch,
                  text("[Group] ranks disagree on device: rank ", rank, " has ", device_name(device),
                       " but rank ", other.rank, " has ", device_name(other.device)));
    }
    settings.require_same(other.settings, rank, other.rank);
  }

  [[nodiscard]] std::int64_t incarnation() const {
    return static_cast<std::int64_t>(name[0] >> (64 - kIncarnationBits) | 1U);
  }
};

std::optional<bool> read_switch(const char* variable) {
  const std::string given = environment(variable);
  Checker("Group", kCpu)
      .require(given.empty() || given == "0" || given == "1", variable, " is '", given, "'; expected 0 or 1");
  return given.empty() ? std::nullopt : std::optional(given == "1");
}

Token process_id() {
  static const Token token = random_token();
  return {token[0], token[1] + static_cast<std::uint64_t>(::getpid())};  // A forked child differs.
}

/// The device's memory, unless mapping that much for every rank would use up the address space.
std::int64_t default_arena_bytes(const DeviceInfo& info, int ranks) {
  std::int64_t addresses = std::int64_t{1} << 43;
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur / 8 < static_cast<rlim_t>(addresses)) {
    addresses = static_cast<std::int64_t>(limit.rlim_cur / 8);
  }
  return std::min(info.memory_bytes, addresses / ranks);
}

net::BufferedSizes buffered_sizes(const Settings& settings, const Nodes& nodes) {
  if (nodes.count() == 1) return {settings.mailbox_bytes, 0};
  if (settings.mail_bytes != 0) return net::BufferedSizes::within(settings.mail_bytes, nodes);
  // By default that is 512 MiB, which holds 256 tokens of top-8 and 7168 channels, at twice the mean load.
  const net::BufferedSizes usual = net::BufferedSizes::within(settings.staging_bytes * 8 / 3, nodes);
  // `Group::mailbox_bytes_for` covers the messages of one direction.
  return {std::max(usual.mailbox_bytes, settings.mailbox_bytes),
          std::max(usual.mail_bytes, 2 * settings.mailbox_bytes)};
}

/// Lets ranks that are threads of one process find each other's memory while they join.
class Listing {
 public:
  struct Entry {
    std::shared_ptr<Mapping> mapping;
    std::shared_ptr<protocol::HostLink> link;
    std::shared_ptr<Peers::SleepStep> sleep_step;
  };

  Listing(const Token& name, Entry entry) : name_(name) {
    const std::scoped_lock lock(mutex);
    entries.emplace(name, std::move(entry));
  }
  Listing(const Listing&) = delete;
  Listing& operator=(const Listing&) = delete;
  ~Listing() {
    const std::scoped_lock lock(mutex);
    entries.erase(name_);
  }

  static Entry find(const Token& name) {
    const std::scoped_lock lock(mutex);
    return entries.at(name);
  }

 private:
  static inline std::mutex mutex;
  static inline std::map<Token, Entry> entries;
  Token name_;
};

class Joiner {
 public:
  /// `refusals` are those of earlier attempts.
  Joiner(const GroupOptions& options, Refusals refusals)
      : options_(options), rank_(options.rank), on_all_ranks_(options) {
    survey_.refusals = std::move(refusals);
    member_.members = std::make_shared<Members>(options.size);
  }

  Membership run() {
    read_cards(on_all_ranks_([this] { return write_card(); }));
    find_nodes();
    std::vector<std::string> addresses = on_all_ranks_([this] { return create_region(); });
    std::vector<std::string> endpoints;
    if (member_.on_fabric) endpoints = on_all_ranks_([this] { return listen_for_machines(); });
    // These are steps of their own, so that no rank waits for what another could not do.
    on_all_ranks_([&] {
      call_processes();
      return call_machines(endpoints);
    });
    on_all_ranks_([this] {
      answer_calls(true);
      answer_calls(false);
      return std::string();
    });
    on_all_ranks_([this] { return map_peers(); });
    if (member_.network) record_warnings(on_all_ranks_([&] { return connect_nodes(std::move(addresses)); }));
    return std::move(member_);
  }

  /// Takes each of the other slots for another process like this one, which is absent.
  Membership run_alone() {
    const std::string own = write_card();
    read_cards(std::vector(options_.size, own));
    for (int rank = 0; rank < options_.size; ++rank) {
      if (rank == rank_) continue;
      cards_[rank].process = {};
      cards_[rank].info.uuid[0] = static_cast<char>(~cards_[rank].info.uuid[0]);
      peers_[rank].member = false;
      member_.members->set(rank, Members::kOut);
    }
    member_.members->agreed_absent = member_.members->absent();
    peers_[rank_].incarnation = cards_[rank_].incarnation();
    find_nodes();
    member_.contact = own + create_region();
    for (const int rank : member_.members->absent()) mark_lost(*member_.link, rank);
    map_peers();
    const std::vector<std::int32_t> mask = member_.members->mask();
    member_.mapping->write({member_.region.mask, std::ssize(std::as_bytes(std::span(mask)))}, mask.data());
    if (member_.network) {
      member_.network->open(cards_[rank_].network_secret, cards_[rank_].incarnation(),
                            spin_.value_or(cores_to_spare_));
      link_warnings_.push_back(member_.network->warning());
    }
    return std::move(member_);
  }

  [[nodiscard]] const std::string& warning() const { return warning_; }
  /// That one, and those of slow links. Only rank 0 has all.
  [[nodiscard]] std::vector<std::string> warnings() const {
    std::vector<std::string> all = link_warnings_;
    all.insert(all.begin(), warning_);
    std::erase(all, "");
    return all;
  }

 private:
  std::string write_card() {
    Card card{};
    card.settings = member_.settings = Settings::of(options_);
    member_.backend =
        options_.device == kCpu ? make_cpu_backend(options_.interrupted) : make_cuda_backend(options_.device);
    fabric_ = read_switch("TOKENFERRY_FABRIC");
    if (!fabric_) fabric_ = options_.fabric;
    spin_ = read_switch("TOKENFERRY_PROXY_SPIN");
    card.version = protocol::kProtocolVersion;
    card.cores = Cores::of_this_thread();
    card.island = std::hash<std::string>()(environment("TOKENFERRY_SIMULATE_ISLAND"));
    card.process = process_id();
    card.name = random_token();
    card.secret = random_token();
    card.network_secret = random_token();
    card.call_bytes = sizeof(protocol::Call);
    card.rank = rank_;
    card.ranks = options_.size;
    card.device = options_.device;
    card.info = member_.backend->info();
    card.arena_bytes =
        round_up(options_.arena_bytes.value_or(default_arena_bytes(card.info, options_.size)), kSegmentUnit);
    return {reinterpret_cast<const char*>(&card), sizeof(card)};
  }

  void read_cards(const std::vector<std::string>& reports) {
    for (int rank = 0; rank < options_.size; ++rank) cards_.push_back(Card::of(reports[rank], rank));
    for (const Card& card : cards_) {
      survey_.machines.push_back(card.cores.machine);
      cards_[rank_].require_same(card);
    }
  }

  void find_nodes() {
    survey_.ranks_per_node = member_.settings.ranks_per_node;
    survey_.fabrics.resize(options_.size);
    if (std::ranges::count(survey_.machines, survey_.machines[rank_]) != options_.size) survey_fabrics();
    const Nodes& nodes = member_.nodes = survey_.nodes();
    for (int node = 0; node < nodes.count(); ++node) member_.on_fabric |= survey_.spans_machines(nodes, node);
    if (rank_ == 0 || !survey_.refusals.empty()) warning_ = survey_.warning(nodes);
    if (rank_ == 0) {
      std::vector<std::string> gpus;
      for (int rank = 0; rank < nodes.first_ranks[1] && on_machine(rank); ++rank)
        gpus.emplace_back(cards_[rank].info.bus_id.data());
      link_warnings_.push_back(pcie_warning(gpus, joined_by_nvlink));
    }
    std::vector<Cores> cores;
    cores.reserve(cards_.size());
    for (const Card& card : cards_) cores.push_back(card.cores);
    // Across nodes, each rank has a proxy thread too.
    cores_to_spare_ = has_cores(cores, rank_, nodes.count() > 1 ? 2 : 1);
  }

  void survey_fabrics() {
    const std::vector<std::string> reports = on_all_ranks_([this] {
      const Fabric own = fabric_.value_or(true) ? member_.backend->fabric(fabric_.has_value())
                                                : Fabric{"", "has them turned off"};
      return text(own.name, "\n", own.obstacle, "\n", own.asked);
    });
    for (int rank = 0; rank < options_.size; ++rank) {
      Fabric& fabric = survey_.fabrics[rank];
      std::istringstream lines(reports[rank]);
      std::getline(std::getline(lines, fabric.name), fabric.obstacle) >> fabric.asked;
    }
  }

  [[nodiscard]] net::Site site() const {
    net::Site site{{}};
    for (int rank = 0; rank < options_.size; ++rank) {
      if (rank == rank_) site.index = site.gpus.size();
      if (same_host(survey_.machines[rank], survey_.machines[rank_]))
        site.gpus.emplace_back(cards_[rank].info.bus_id.data());
    }
    site.machine_split = std::ranges::any_of(survey_.refusals, [this](const auto& refusal) {
      return on_machine(refusal.first.first) && on_machine(refusal.first.second);
    });
    return site;
  }

  [[nodiscard]] bool on_machine(int rank) const { return survey_.machines[rank] == survey_.machines[rank_]; }
  [[nodiscard]] bool on_node(int rank) const { return member_.nodes.together(rank, rank_); }
  [[nodiscard]] bool in_process(int rank) const { return cards_[rank].process == cards_[rank_].process; }
  [[nodiscard]] std::int64_t capacity(int rank) const {
    return member_.fixed_bytes + cards_[rank].arena_bytes;
  }

  /// Returns this rank's network address, if it needs one.
  std::string create_region() {
    const Card& own = cards_[rank_];
    Neighbours neighbours{
        cores_to_spare_, {}, {}, survey_.spans_machines(member_.nodes, member_.nodes.node_of[rank_]), {}};
    Unreachable unreachable;
    bool shared = false;
    int on_device = 0;
    for (int rank = 0; rank < options_.size; ++rank) {
      if (in_process(rank)) neighbours.devices_in_process.push_back(cards_[rank].device);
      if (in_process(rank) && on_node(rank)) {
        neighbours.readers.push_back(cards_[rank].device);
        if (!member_.backend->reaches(cards_[rank].device))
          unreachable.refusals[{rank_, rank}] = "their GPUs have no peer access";
      }
      shared |= on_node(rank) && !in_process(rank);
      if (cards_[rank].info.uuid == own.info.uuid) {
        ++on_device;
      } else if (on_node(rank) && on_machine(rank)) {
        neighbours.gpus.emplace_back(cards_[rank].info.bus_id.data());
      }
    }
    if (!unreachable.refusals.empty()) throw Unreachable(unreachable);
    member_.ranks_on_device = std::max(on_device, 1);
    // All ranks' blocks must fit on a shared GPU together.
    member_.max_sms = std::clamp(own.info.sms / member_.ranks_on_device, 1, protocol::kMaxBlocks);
    member_.backend->join(neighbours);

    const net::BufferedSizes buffered = buffered_sizes(own.settings, member_.nodes);
    member_.region = protocol::Region::of(options_.size, buffered.mailbox_bytes, own.settings.staging_bytes);
    std::optional<net::NetLayout> net_context;
    if (member_.nodes.count() > 1)
      net_context = net::NetLayout::of(member_.nodes, rank_, member_.region, buffered.mail_bytes,
                                       own.settings.round_bytes, own.device == kCpu);
    member_.fixed_bytes =
        round_up(net_context ? net_context->region_bytes : member_.region.bytes, kSegmentUnit);
    if (member_.fixed_bytes > own.info.memory_bytes) {
      throw Error(ErrorCode::kOutOfMemory,
                  text("[Group] mailbox_bytes (", own.settings.mailbox_bytes, ") and staging_bytes (",
                       own.settings.staging_bytes, ") need ", member_.fixed_bytes,
                       " bytes, but the device has ", own.info.memory_bytes));
    }
    member_.link = protocol::ReceivedVotes::attach(member_.backend->make_host_link());
    addresses_ = member_.backend->reserve(capacity(rank_));
    const Range fixed{0, member_.fixed_bytes};
    segment_ = addresses_->create(fixed, shared);
    // The region goes with the group, even if tensors keep the arena.
    member_.mapping = {addresses_.get(), [addresses = addresses_, fixed](Mapping* /*mapping*/) mutable {
                         std::exchange(addresses, nullptr)->abandon({fixed});
                       }};
    listing_.emplace(own.name,
                     Listing::Entry{member_.mapping, member_.link, std::make_shared<Peers::SleepStep>(0)});
    if (shared) listener_ = Socket::listen(own.name, SOMAXCONN);
    if (!net_context) return {};
    member_.network = std::make_shared<net::Network>(options_, *member_.backend, *member_.mapping,
                                                     *member_.link, member_.nodes, *net_context, site());
    return member_.network->address();
  }

  static void adopt(Peers::Peer& peer, Socket socket) {
    peer.process = socket.process();
    peer.socket = std::move(socket);
  }

  std::string listen_for_machines() {
    Endpoint endpoint;
    machine_listener_ = endpoint.listen(options_.size);
    return {reinterpret_cast<const char*>(&endpoint), sizeof(endpoint)};
  }

  std::string call_machines(const std::vector<std::string>& endpoints) {
    const Deadline deadline = steady_clock::now() + kCallTime;
    Unreachable unreachable;
    for (int rank = 0; rank < rank_; ++rank) {
      if (!on_node(rank) || on_machine(rank)) continue;
      Endpoint endpoint;
      endpoints[rank].copy(reinterpret_cast<char*>(&endpoint), sizeof(endpoint));
      try {
        peers_[rank].socket = endpoint.connect(deadline);
        if (!peers_[rank].socket.send({Message::kHello, rank_, 0, cards_[rank].secret}))
          throw_errno("greet it");
      } catch (const Error& error) {
        unreachable.refusals[{rank_, rank}] = error.what();
      }
    }
    if (!unreachable.refusals.empty()) throw Unreachable(unreachable);
    return {};
  }

  /// Each rank calls those below it.
  void call_processes() {
    for (int rank = 0; rank < rank_; ++rank) {
      if (in_process(rank) || !on_node(rank) || !on_machine(rank)) continue;
      Socket socket = Socket::connect(cards_[rank].name);
      const std::optional<int> process = socket.trusted_process();
      if (!process || !socket.send({Message::kHello, rank_, 0, cards_[rank].secret})) {
        throw Error(ErrorCode::kSystem, text("[Group] rank ", rank, " has gone or belongs to another user"));
      }
      adopt(peers_[rank], std::move(socket));
    }
  }

  /// Only processes that know the secret get any memory, and on this machine only this user's.
  void answer_calls(bool from_machine) {
    const Deadline deadline = steady_clock::now() + kJoinTime;
    const auto expected = [&](std::int64_t number) {
      const auto rank = static_cast<int>(number);
      return number > rank_ && number < options_.size && on_node(rank) && !in_process(rank) &&
             on_machine(rank) == from_machine && !peers_[rank].socket;
    };
    int callers = 0;
    for (int rank = 0; rank < options_.size; ++rank) callers += expected(rank) ? 1 : 0;
    while (callers > 0) {
      Socket socket = (from_machine ? listener_ : machine_listener_).accept(deadline);
      if (!socket)
        throw Error(ErrorCode::kTimeout, text("[Group] ", callers, " ranks did not connect to rank ", rank_));
      const std::optional<int> process = from_machine ? socket.trusted_process() : std::nullopt;
      Message hello;
      Descriptor unused;
      // Ranks greeted a step ago, so a silent caller is a stranger.
      if ((from_machine && !process) || !socket.receive(hello, unused, steady_clock::now() + kCallTime))
        continue;
      if (hello.secret != cards_[rank_].secret || !expected(hello.first)) continue;
      if (process) {
        adopt(peers_[hello.first], std::move(socket));
      } else {
        peers_[hello.first].socket = std::move(socket);
      }
      --callers;
    }
  }

  std::string map_peers() {
    const Deadline deadline = steady_clock::now() + kJoinTime;
    std::vector<Peers::Peer> peers = std::move(peers_);
    for (int rank = 0; rank < options_.size; ++rank) {
      peers[rank].capacity = capacity(rank);
      peers[rank].on_other_machine = !on_machine(rank) || !on_node(rank);
      if (!on_node(rank)) {
        peers[rank].mapping = member_.mapping;  // See comm/net/link.hpp.
      } else if (in_process(rank)) {
        Listing::Entry entry = Listing::find(cards_[rank].name);
        peers[rank].mapping = std::move(entry.mapping);
        peers[rank].link = std::move(entry.link);
        peers[rank].sleep_step = std::move(entry.sleep_step);
      } else {
        peers[rank].mapping = member_.backend->reserve(capacity(rank));
        peers[rank].simulate_refusal = cards_[rank].island != cards_[rank_].island;
        peers[rank].sleep_step = std::make_shared<Peers::SleepStep>(0);
      }
    }
    member_.peers = std::make_shared<Peers>(
        rank_, std::move(peers),
        Peers::Layout{member_.region, member_.fixed_bytes, member_.nodes.count() > 1},
        Peers::Door{member_.contact.empty() ? Socket() : std::move(listener_), cards_[rank_].secret});
    Peers* links = member_.peers.get();
    member_.backend->initialise(member_.mapping->base(), member_.region, links->bases());
    links->offer({0, member_.fixed_bytes}, segment_);
    links->await_answers(deadline);
    Unreachable unreachable;
    for (const auto& [rank, reason] : links->await_regions(deadline))
      unreachable.refusals[{rank_, rank}] = reason;
    if (!unreachable.refusals.empty()) throw Unreachable(unreachable);
    member_.arena = std::make_shared<Arena>(addresses_, Range{member_.fixed_bytes, cards_[rank_].arena_bytes},
                                            member_.peers);
    return {};
  }

  std::string connect_nodes(std::vector<std::string> addresses) {
    std::vector<Token> secrets;
    secrets.reserve(cards_.size());
    for (const Card& card : cards_) secrets.push_back(card.network_secret);
    member_.network->connect(std::move(addresses), std::move(secrets), spin_.value_or(cores_to_spare_),
                             steady_clock::now() + kJoinTime);
    return member_.network->warning();
  }

  /// Many ranks may have the same to say, so the first speaks for all.
  void record_warnings(const std::vector<std::string>& reports) {
    const auto first = std::ranges::find_if_not(reports, &std::string::empty);
    if (first != reports.end()) link_warnings_.push_back(*first);
  }

  const GroupOptions& options_;
  int rank_;
  BootstrapStep on_all_ranks_;
  Membership member_;
  Survey survey_{};
  std::string warning_;
  std::vector<std::string> link_warnings_;
  std::optional<bool> fabric_;
  std::optional<bool> spin_;
  std::vector<Card> cards_;
  bool cores_to_spare_ = false;
  std::shared_ptr<Mapping> addresses_;
  SharedSegment segment_;
  std::vector<Peers::Peer> peers_ = std::vector<Peers::Peer>(options_.size);
  Socket listener_;
  Socket machine_listener_;
  std::optional<Listing> listing_;
};

}  // namespace

void check_contact(const Membership& member, int own_rank, int rank, const std::string& contact) {
  const Card own = Card::of(member.contact, own_rank);
  const Card card = Card::of(contact, rank);
  Checker("connect", kCpu)
      .require(card.rank == rank && card.ranks == own.ranks, "contact is that of rank ", card.rank, " of ",
               card.ranks, "; expected rank ", rank, " of ", own.ranks);
  own.require_same(card);
  if (!member.nodes.together(rank, own_rank))
    return member.network->check_address(rank, contact.substr(sizeof(Card)));
  const std::string both = text("[Group] the slots ", own_rank, " and ", rank, " are on one node, but ");
  if (card.cores.machine != own.cores.machine) {
    throw Error(ErrorCode::kMismatch,
                text(both, "their processes are on different machines; start the group with ",
                     "TOKENFERRY_RANKS_PER_NODE set to the slots of a machine"));
  }
  if (!member.backend->add_neighbour(card.info.bus_id.data())) {
    throw Error(ErrorCode::kMismatch, text(both, "their GPUs have no native atomics, which graphs that rank ",
                                           own_rank, " captured may need; capture after both have joined"));
  }
}

std::int64_t incarnation_of(const std::string& contact) { return Card::of(contact, -1).incarnation(); }

void connect_to(const Membership& member, int own_rank, int rank, const std::string& contact) {
  const Card card = Card::of(contact, rank);
  if (member.nodes.together(rank, own_rank))
    return member.peers->expect(rank, card.name, card.secret, card.incarnation());
  member.network->expect(rank, contact.substr(sizeof(Card)), card.network_secret, card.incarnation());
}

Membership join_group(const GroupOptions& options) {
  const Checker check("Group", kCpu);
  check.range("the number of ranks", options.size, 1, kMaxRanks);
  check.range("rank", options.rank, 0, options.size - 1);
  check.require(options.size == 1 || options.all_gather || options.elastic != Elastic::kNo,
                "all_gather is missing");
  // Only an import shows whether it works. Each attempt that fails parts more ranks, so this ends.
  for (Refusals refusals;;) {
    Joiner joiner(options, refusals);
    try {
      Membership member = options.elastic == Elastic::kNo ? joiner.run() : joiner.run_alone();
      if (options.rank != 0) return member;
      for (const std::string& warning : joiner.warnings()) {
        if (options.warn) {
          options.warn(warning);
        } else {
          std::cerr << text("Tokenferry: ", warning, "\n");
        }
      }
      return member;
    } catch (Unreachable& found) {
      refusals.merge(found.refusals);
    } catch (const Error& error) {
      if (refusals.empty()) throw;
      throw Error(error.code(), text(error.what(), "\n", joiner.warning()));
    }
  }
}

}  // namespace tokenferry
