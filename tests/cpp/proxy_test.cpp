// The proxy on a transport whose messages the test reorders, holds back and damages.
#include "net/proxy.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "comm/waiting.hpp"
#include "net/row_service.hpp"
#include "net/slots.hpp"

namespace tokenferry::net {
namespace {

using namespace protocol::net;
using protocol::stamp;

constexpr int kRanks = 3;
constexpr std::int64_t kSlotBytes = 64;
constexpr Token kSecret{7, 11};

/// A body's handle points to its State, and its bytes land when that is no longer kRunning.
class Wire final : public Transport {
 public:
  [[nodiscard]] std::string address() const override { return {}; }
  [[nodiscard]] bool reaches_devices() const override { return false; }
  [[nodiscard]] bool has_rdma() const override { return false; }
  [[nodiscard]] std::string describe(int /*peer*/) const override { return {}; }
  void enrol(Area& /*area*/) override {}
  void withdraw(Area& /*area*/) override {}
  void listen(Listener given) override { listener = std::move(given); }
  void connect(int /*peer*/, const std::string& /*address*/) override {}
  [[nodiscard]] const char* failure(int /*peer*/) const override { return nullptr; }
  void cut(int /*peer*/) override {}
  Request send(int /*peer*/, std::span<const std::byte> /*head*/, const Area& /*area*/,
               std::int64_t /*offset*/, std::int64_t /*bytes*/) override {
    return {&sending, State::kRunning};
  }
  Request send_eagerly(int /*peer*/, std::span<const std::byte> /*head*/,
                       std::span<const iovec> parts) override {
    std::string& body = sent.emplace_back();
    for (const iovec& part : parts) body.append(static_cast<const char*>(part.iov_base), part.iov_len);
    return {};
  }
  Request receive(Body body, const Area& /*area*/, std::int64_t offset) override {
    started.push_back(offset);
    return {body.handle, State::kRunning};
  }
  void drop(Body /*body*/) override {}
  State poll(Request& request) override {
    if (request.state == State::kRunning) request.state = *static_cast<State*>(request.handle);
    return request.state;
  }
  void abandon(Request& /*request*/) override {}
  bool progress() override { return false; }
  void sleep(int /*descriptor*/, std::chrono::nanoseconds /*longest*/) override {}

  Listener listener;
  State sending = State::kDone;
  std::vector<std::int64_t> started;
  std::vector<std::string> sent;
};

/// Rank 0, alone on its node.
class ProxyTest : public ::testing::Test {
 protected:
  ProxyTest() {
    net_context.ring = ring.data();
    net_context.ring_size = ring.size();
    net_context.flags = flags.data();
    net_context.size = 1;
    net_context.message_slot_bytes = kSlotBytes;
    const Area area{nullptr, 1000};
    proxy = std::make_unique<Proxy>(
        wire, Proxy::Setup{0, std::vector(kRanks, kSecret), net_context, host.get(), area_of(headers), area,
                           area_of(message_buffer), [] { return true; }, [] {}, 16});
  }

  static Area area_of(std::string& bytes) {
    return {reinterpret_cast<std::byte*>(bytes.data()), std::ssize(bytes)};
  }

  static std::string bytes_of(std::uint64_t word) {
    return {reinterpret_cast<const char*>(&word), sizeof(word)};
  }

  /// The header "head" of a call comes, with a payload that may take any place from byte 16 of the slot on.
  void announce_header(std::uint64_t sequence, int sender, std::uint64_t epoch, const std::string& payload,
                       std::uint64_t last_epoch = 0, Token secret = kSecret) {
    std::string& body =
        bodies.emplace_back("head" + payload + bytes_of(stamp(last_epoch == 0 ? epoch : last_epoch)));
    const Envelope envelope{secret,
                            sequence,
                            {sender,
                             kHeader,
                             {stamp(epoch), MessageSpan::at(16, std::ssize(payload)).value()},
                             0,
                             4 * sender,
                             4}};
    wire.listener(std::as_bytes(std::span(&envelope, 1)), {body.data(), std::ssize(body), true});
  }

  void header_arrives(std::uint64_t sequence, int sender, std::uint64_t epoch, const std::string& payload,
                      std::uint64_t last_epoch = 0, Token secret = kSecret) {
    announce_header(sequence, sender, epoch, payload, last_epoch, secret);
    proxy->step();
  }

  /// As a call would read it.
  [[nodiscard]] std::string payload(std::uint64_t epoch, int from) const {
    const std::int64_t slot = protocol::slot_of(epoch);
    const MessageSpan found = MessageSpan::of(net_context.flag(slot, kRanks, from, kHeader)->value);
    if (flag(epoch, from, kHeader) != stamp(epoch)) return "no header";
    if (flag(epoch, from, kPayload) != stamp(epoch)) return "overwritten";
    return found.place == MessageSpan::kUndelivered
               ? "undelivered"
               : message_buffer.substr(slot * kSlotBytes + found.offset(), found.bytes());
  }

  void post_header(std::uint64_t epoch) {
    for (int peer = 1; peer < kRanks; ++peer, ++posts)
      ring.at(posts) = {{peer, kHeader, {stamp(epoch), 0}}, posts + 1};
  }

  void send_header(std::uint64_t epoch) {
    post_header(epoch);
    proxy->step();
  }

  void arrive(std::uint64_t sequence, const Put& put, State* state, Token secret = kSecret) {
    const Envelope envelope{secret, sequence, put};
    wire.listener(std::as_bytes(std::span(&envelope, 1)), {state, put.bytes});
    proxy->step();
  }

  [[nodiscard]] std::uint64_t flag(std::uint64_t epoch, int from, int signal) const {
    return net_context.flag(protocol::slot_of(epoch), kRanks, from, signal)->stamp;
  }

  const std::string a = std::string(16, 'a');
  const std::string b = std::string(32, 'b');
  std::string headers = std::string(4 * kRanks, '.');
  std::string message_buffer = std::string(protocol::kCallSlots * kSlotBytes, '.');
  std::deque<std::string> bodies;
  std::array<Post, 16> ring{};
  std::uint32_t posts = 0;
  std::array<Flag, std::size_t{protocol::kCallSlots} * kRanks * kSignals> flags{};
  std::unique_ptr<protocol::HostLink> host = std::make_unique<protocol::HostLink>();
  NetContext net_context{};
  Wire wire;
  std::unique_ptr<Proxy> proxy;
  State done = State::kDone;
  State slow = State::kRunning;
};

TEST_F(ProxyTest, AFlagWaitsForItsOwnBytesAndAllEarlierOnes) {
  send_header(2);
  arrive(1, {1, kReply, {stamp(2, 1), 1}, 0, 0, 8}, &done);
  EXPECT_TRUE(wire.started.empty());
  arrive(0, {1, kRequest, {stamp(2, 1), 1}, 0, 100, 8}, &slow);
  EXPECT_EQ(wire.started, (std::vector<std::int64_t>{100, 0}));
  EXPECT_EQ(flag(2, 1, kReply), 0);
  slow = State::kDone;
  proxy->step();
  EXPECT_EQ(flag(2, 1, kReply), stamp(2, 1));
}

TEST_F(ProxyTest, AFailedTransferRaisesNoFlagAndLosesThePeer) {
  State failed = State::kFailed;
  send_header(2);
  arrive(0, {1, kRequest, {stamp(2, 1), 0}, 0, 0, 8}, &failed);
  EXPECT_EQ(flag(2, 1, kRequest), 0);
  EXPECT_EQ(host->lost[1], 1);
  EXPECT_EQ(host->lost[2], 0);
}

TEST_F(ProxyTest, NothingLandsOutsideTheAreas) {
  send_header(2);
  arrive(0, {1, kRequest, {stamp(2, 1), 0}, 0, 993, 8}, &done);
  arrive(0, {2, kRequest, {stamp(2, 1), 0}, 0, -8, 8}, &done);
  EXPECT_TRUE(wire.started.empty());
  EXPECT_EQ(host->lost[1] + host->lost[2], 2);
}

TEST_F(ProxyTest, MessagesFromOutsideTheGroupAreIgnored) {
  header_arrives(0, 1, 2, a, 0, {7, 12});
  for (const int sender : {-1, 0, kRanks}) header_arrives(0, sender, 2, a);
  EXPECT_EQ(headers + message_buffer, std::string(headers.size() + message_buffer.size(), '.'));
  EXPECT_EQ(host->lost[1], 0);
}

TEST_F(ProxyTest, AHeaderAndItsPayloadAreOneMessage) {
  headers.replace(0, 4, "ours");
  message_buffer.replace(kSlotBytes, 16, a);
  net_context.flag(1, kRanks, 0, kPayload)->stamp = stamp(5);
  ring.at(0) = {{2, kHeader, {stamp(5), MessageSpan::at(16, 16).value()}, kSlotBytes, 0, 4}, 1};
  proxy->step();
  EXPECT_EQ(wire.sent, std::vector{"ours" + a + bytes_of(stamp(5))});
  EXPECT_EQ(proxy->traffic().messages, 1);

  header_arrives(0, 2, 5, b);
  header_arrives(0, 1, 5, a);
  EXPECT_EQ(headers, "oursheadhead");
  EXPECT_EQ(payload(5, 1) + payload(5, 2), a + b);
  EXPECT_EQ(proxy->traffic().copied_bytes, a.size() + b.size());
}

TEST_F(ProxyTest, TheStampOfALongPayloadIsReadOnlyAfterThePayload) {
  headers.replace(0, 4, "ours");
  std::uint64_t& claim = net_context.flag(1, kRanks, 0, kPayload)->stamp = stamp(5);
  ring.at(0) = {{2, kHeader, {stamp(5), MessageSpan::at(16, 32).value()}, kSlotBytes, 0, 4}, 1};
  wire.sending = State::kRunning;
  proxy->step();
  EXPECT_TRUE(wire.sent.empty());
  claim = stamp(9);  // The receiver has stalled, and a later call takes the slot.
  wire.sending = State::kDone;
  proxy->step();
  EXPECT_EQ(wire.sent, std::vector{"ours" + bytes_of(stamp(9))});
  EXPECT_FALSE(proxy->transferring());
}

TEST_F(ProxyTest, NoHeaderFollowsAPayloadThatFailed) {
  ring.at(0) = {{2, kHeader, {stamp(5), MessageSpan::at(16, 32).value()}, kSlotBytes, 0, 4}, 1};
  wire.sending = State::kFailed;
  proxy->step();
  EXPECT_TRUE(wire.sent.empty());
  EXPECT_FALSE(proxy->transferring());
  EXPECT_EQ(host->lost[2], 1);
}

TEST_F(ProxyTest, APayloadWithoutRoomSparesThoseThatLeave) {
  header_arrives(0, 1, 4, b);
  header_arrives(0, 2, 4, b);
  EXPECT_EQ(payload(4, 1), b);
  EXPECT_EQ(payload(4, 2), "undelivered");
  EXPECT_EQ(message_buffer.substr(0, 32), std::string(32, '.'));
}

TEST_F(ProxyTest, AMessageThatItsSenderWroteOverIsDropped) {
  header_arrives(0, 1, 5, a, 9);
  EXPECT_EQ(payload(5, 1), "no header");
  header_arrives(1, 1, 6, a);
  EXPECT_EQ(payload(6, 1), a);
}

TEST_F(ProxyTest, ALatePeerCannotTakeASlotAndAnEarlyOneIsNoticed) {
  send_header(9);
  header_arrives(0, 1, 9, b);
  header_arrives(0, 2, 5, b);
  EXPECT_EQ(payload(9, 1), b);
  header_arrives(1, 2, 13, a);
  EXPECT_EQ(payload(9, 1), "overwritten");
}

TEST_F(ProxyTest, RestartedEpochsFindTheirSlotsEmpty) {
  for (std::uint64_t life = 0; life < 3; ++life) {
    const int first = life % 2 == 0 ? 1 : 2;
    for (std::uint64_t epoch = 1; epoch <= 3; ++epoch) {
      const std::uint64_t sequence = 3 * life + epoch - 1;
      header_arrives(sequence, first, epoch, a);
      header_arrives(sequence, 3 - first, epoch, b);
      EXPECT_EQ(payload(epoch, first) + payload(epoch, 3 - first), a + b);
    }
    proxy->restart();
  }
}

TEST_F(ProxyTest, TheFirstCallSparesThePayloadsOfARankThatSatItOut) {
  for (std::uint64_t epoch = 2; epoch <= protocol::kCallSlots; ++epoch)
    header_arrives(epoch - 2, 2, epoch, a);
  for (std::uint64_t epoch = 1; epoch <= protocol::kCallSlots; ++epoch)
    header_arrives(epoch - 1, 1, epoch, b);
  for (std::uint64_t epoch = 2; epoch <= protocol::kCallSlots; ++epoch)
    EXPECT_EQ(payload(epoch, 2) + payload(epoch, 1), a + b);
}

TEST_F(ProxyTest, APeerThatIsLateForItsFirstCallsCannotTakeASlot) {
  for (std::uint64_t epoch = 1; epoch <= 2; ++epoch) {
    send_header(8 + epoch);
    header_arrives(epoch - 1, 1, 8 + epoch, b);
    header_arrives(epoch - 1, 2, epoch, a);
  }
  send_header(11);
  EXPECT_EQ(payload(9, 1) + payload(10, 1), b + b);
  EXPECT_EQ(payload(1, 2) + payload(2, 2), "no headerno header");
}

TEST_F(ProxyTest, AfterARestartAPeerThatCallsFirstIsHeard) {
  send_header(8);
  post_header(9);  // The proxy has yet to see this one.
  proxy->restart();
  header_arrives(0, 1, 1, a);
  header_arrives(1, 1, 2, b);
  send_header(1);
  EXPECT_EQ(payload(1, 1) + payload(2, 1), a + b);
}

TEST_F(ProxyTest, ARestartForgetsAFirstCallThatThisRankMissed) {
  for (const int peer : {1, 2}) arrive(0, {peer, kJoined, {}}, &done);
  header_arrives(1, 1, 1, a);
  announce_header(1, 2, 1, b);
  proxy->restart();
  send_header(1);
  EXPECT_EQ(payload(1, 1) + payload(1, 2), "no headerno header");
}

TEST_F(ProxyTest, ARestartForgetsAllThatAPeerSendsBeforeItAnswers) {
  for (const int peer : {1, 2}) arrive(0, {peer, kJoined, {}}, &done);
  header_arrives(1, 1, 1, a);
  proxy->restart();
  header_arrives(1, 2, 1, b);
  arrive(0, {2, kGaveUp, {stamp(1), 0}}, &done);
  arrive(0, {2, kFoundLate, {stamp(1), 1}}, &done);
  arrive(2, {2, kRestartSeen, {}}, &done);
  EXPECT_TRUE(proxy->restarting());
  arrive(2, {1, kRestartSeen, {}}, &done);
  EXPECT_FALSE(proxy->restarting());
  EXPECT_EQ(payload(1, 1) + payload(1, 2), "no headerno header");
  EXPECT_EQ(host->gave_up[1][2], 0);
  EXPECT_EQ(host->late[1], protocol::kOnTime);
  header_arrives(3, 2, 1, a);
  header_arrives(3, 1, 1, b);
  EXPECT_EQ(payload(1, 2) + payload(1, 1), a + b);
}

TEST_F(ProxyTest, APeersRestartTakesBackItsWordOfGivingUp) {
  arrive(0, {1, kGaveUp, {stamp(3), 0}}, &done);
  EXPECT_EQ(host->gave_up[3][1], stamp(3));
  arrive(0, {1, kRestarted, {}}, &done);
  EXPECT_EQ(host->gave_up[3][1], 0);
}

TEST_F(ProxyTest, APeerThatIsLateForItsFirstCallCanLeaveWhileThisRankIsIdle) {
  send_header(9);
  header_arrives(0, 2, 1, a);
  arrive(1, {2, kLeaving, {}}, &done);
  EXPECT_EQ(host->lost[2], protocol::kEnded);
}

TEST_F(ProxyTest, APayloadThatComesApartHoldsBackItsHeaderAndItsSlot) {
  const std::uint64_t size = MessageSpan::at(16, 32).value();
  arrive(0, {1, kPayload, {stamp(5), size}, 0, 0, 32}, &slow);
  std::string body = "head" + bytes_of(stamp(5));
  const Envelope envelope{kSecret, 1, {1, kHeader, {stamp(5), size}, 0, 4, 4}};
  wire.listener(std::as_bytes(std::span(&envelope, 1)), {body.data(), std::ssize(body), true});
  proxy->step();
  EXPECT_EQ(payload(5, 1), "no header");
  arrive(0, {2, kPayload, {stamp(9), size}, 0, 0, 32}, &done);
  EXPECT_EQ(wire.started, std::vector{kSlotBytes + 32});
  slow = State::kDone;
  proxy->step();
  EXPECT_EQ(MessageSpan::of(net_context.flag(1, kRanks, 1, kHeader)->value).offset(), 32);
  EXPECT_EQ(wire.started.size(), 2);
  EXPECT_EQ(proxy->traffic().copied_bytes, 0);
}

TEST_F(ProxyTest, TheRoundsOfAFailedCallNeverLandOnThoseOfTheNext) {
  send_header(2);
  arrive(0, {1, kRequest, {stamp(2, 1), 0}, 0, 100, 8}, &slow);
  send_header(3);
  arrive(1, {1, kRequest + 1, {stamp(2, 2), 0}, 0, 200, 8}, &done);
  arrive(0, {2, kRequest, {stamp(3, 1), 0}, 0, 104, 8}, &done);
  EXPECT_EQ(wire.started, (std::vector<std::int64_t>{100}));
  slow = State::kDone;
  proxy->step();
  EXPECT_EQ(wire.started, (std::vector<std::int64_t>{100, 104}));
  EXPECT_EQ(flag(3, 2, kRequest), stamp(3, 1));
}

TEST_F(ProxyTest, AServiceTakesOnlyItsOwnMessagesAndOnlyInRange) {
  std::array<Flag, 2> raised{};
  proxy->attach(5, std::make_shared<Slots>(Place{{nullptr, 100}, 0, nullptr}, nullptr, raised));
  arrive(0, {1, 1, {7, 8}, 0, 10, 8, 1, 4}, &done);
  arrive(1, {1, 1, {8, 8}, 0, 20, 8, 1, 5}, &done);
  EXPECT_EQ(raised[1].stamp, 8);
  EXPECT_EQ(host->lost[1], 0);
  arrive(2, {1, 2, {9, 8}, 0, 30, 8, 1, 5}, &done);
  arrive(0, {2, 0, {9, 8}, 0, 93, 8, 1, 5}, &done);
  EXPECT_EQ(wire.started, (std::vector<std::int64_t>{20}));
  EXPECT_EQ(host->lost[1] + host->lost[2], 2);
}

TEST(RowServiceTest, RefusesRowsAndSizesOutOfRange) {
  const auto table = std::make_shared<std::array<std::byte, 12>>();
  std::array<Flag, 2> raised{};
  const std::array<std::int64_t, 1> asked{4};
  std::array<std::byte, 4> inbox{};
  RowService service({0,
                      {1, 1},
                      {false, true},
                      3,
                      4,
                      1,
                      {table, table->data()},
                      nullptr,
                      asked.data(),
                      inbox.data(),
                      raised.data()});
  int sent = 0;
  const auto send = [&sent](const Put& /*put*/, const Place& /*place*/) { ++sent; };
  const auto deliver = [&](const Put& put, std::int64_t body) {
    const std::optional<Place> place = service.place_for(put);
    if (place) std::memcpy(place->area.data, &body, std::min<std::size_t>(put.bytes, sizeof(body)));
    return place && service.landed(put, *place, send);
  };
  for (const std::int64_t row : {-1, 3}) EXPECT_FALSE(deliver({1, RowService::kAsk, {1, 0}, 0, 0, 8}, row));
  for (const std::int64_t bytes : {0, 12, 1 << 30})
    EXPECT_FALSE(deliver({1, RowService::kAsk, {}, 0, 0, bytes}, 0));
  EXPECT_EQ(sent, 0);
  EXPECT_TRUE(deliver({1, RowService::kAsk, {1, 0}, 0, 0, 8}, 2));
  service.posted({0, 0, {1, 1}}, send);
  EXPECT_EQ(sent, 2);
  EXPECT_FALSE(deliver({1, RowService::kRows, {1, 0}, 0, 0, 8}, 9));
  EXPECT_FALSE(deliver({1, RowService::kRows, {1, 1}, 0, 0, 4}, 9));
  EXPECT_EQ(raised[1].stamp, 0);
  EXPECT_TRUE(deliver({1, RowService::kRows, {1, 0}, 0, 0, 4}, 9));
  EXPECT_EQ(raised[1].stamp, 1);
  EXPECT_EQ(inbox[0], std::byte{9});
}

}  // namespace
}  // namespace tokenferry::net
