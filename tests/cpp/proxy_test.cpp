// The proxy on a transport whose messages the test reorders, holds back and damages.
#include "net/proxy.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <memory>

#include "kernels/sync/waiting.hpp"
#include "net/row_service.hpp"
#include "net/slots.hpp"

namespace tokenferry::net {
namespace {

using namespace protocol::net;
using protocol::stamp;

constexpr int kRanks = 3;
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
  std::vector<std::int64_t> started;
};

/// Rank 0, alone on its node.
class ProxyTest : public ::testing::Test {
 protected:
  ProxyTest() {
    net_context.ring = ring.data();
    net_context.ring_size = ring.size();
    net_context.flags = flags.data();
    net_context.size = 1;
    const Area area{nullptr, 1000};
    proxy = std::make_unique<Proxy>(wire, Proxy::Setup{0, std::vector(kRanks, kSecret), net_context,
                                                       host.get(), area, area, [] { return true; }, [] {}});
  }

  void send_header(std::uint64_t epoch) {
    for (int peer = 1; peer < kRanks; ++peer, ++posts)
      ring.at(posts) = {{peer, kHeader, {stamp(epoch), 0}}, posts + 1};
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
  arrive(1, {1, kHeader, {stamp(2), 1}, 0, 0, 8}, &done);
  EXPECT_TRUE(wire.started.empty());
  arrive(0, {1, kMail, {stamp(2), 1}, 0, 100, 8}, &slow);
  EXPECT_EQ(wire.started, (std::vector<std::int64_t>{100, 0}));
  EXPECT_EQ(flag(2, 1, kHeader), 0);
  slow = State::kDone;
  proxy->step();
  EXPECT_EQ(flag(2, 1, kHeader), stamp(2));
}

TEST_F(ProxyTest, AFailedTransferRaisesNoFlagAndLosesThePeer) {
  State failed = State::kFailed;
  arrive(0, {1, kHeader, {stamp(2), 0}, 0, 0, 8}, &failed);
  EXPECT_EQ(flag(2, 1, kHeader), 0);
  EXPECT_EQ(host->lost[1], 1);
  EXPECT_EQ(host->lost[2], 0);
}

TEST_F(ProxyTest, NothingLandsOutsideTheAreas) {
  arrive(0, {1, kMail, {stamp(2), 0}, 0, 993, 8}, &done);
  arrive(0, {2, kMail, {stamp(2), 0}, 0, -8, 8}, &done);
  EXPECT_TRUE(wire.started.empty());
  EXPECT_EQ(host->lost[1] + host->lost[2], 2);
}

TEST_F(ProxyTest, MessagesFromOutsideTheGroupAreIgnored) {
  arrive(0, {1, kHeader, {stamp(2), 0}, 0, 0, 8}, &done, {7, 12});
  for (const int sender : {-1, 0, kRanks}) arrive(0, {sender, kHeader, {stamp(2), 0}, 0, 0, 8}, &done);
  EXPECT_TRUE(wire.started.empty());
  EXPECT_EQ(host->lost[1], 0);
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
