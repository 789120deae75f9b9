// The pipeline, all-gathers and tables, so that the sanitizers see them. The Python suite has the details.
#include <gtest/gtest.h>

#include <numeric>

#include "backend/cpu/machine.hpp"
#include "extras/all_gather.hpp"
#include "extras/engram.hpp"
#include "extras/pipeline.hpp"
#include "ranks.hpp"

namespace tokenferry::testing {
namespace {

constexpr int kRanks = 3;
constexpr std::int64_t kBudget = 32 << 20;

std::vector<std::int32_t> numbers(std::int32_t first, std::int64_t count) {
  std::vector<std::int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void with_groups(const std::function<void(Group&)>& body) {
  run_ranks(kRanks, [&](GroupOptions options) {
    options.staging_bytes = options.mailbox_bytes = 1 << 20;
    Group group(options);
    body(group);
    group.barrier(own_stream());
    group.synchronize(own_stream());
  });
}

TEST(ExtraTransfers, MessagesGoRoundTheRing) {
  with_groups([](Group& group) {
    constexpr int kMessages = 6;
    const int before = (group.rank() + kRanks - 1) % kRanks;
    const auto count = [](int message) { return std::int64_t{message % 2 == 0 ? 300'001 : 20'001}; };
    std::vector<Tensor> sent;
    std::vector<Tensor> got;
    for (int message = 0; message < kMessages; ++message) {
      sent.push_back(
          upload(group, numbers(group.rank() * 10 + message, count(message)), kInt32, {count(message)}));
      got.push_back(poisoned(group, sent.back(), false));
    }
    pipeline::configure(group.engine(), 4 * count(0), 2, kBudget, own_stream());
    for (int message = 0; message < kMessages; ++message) {
      pipeline::send(group.engine(), sent[message], (group.rank() + 1) % kRanks, 0, own_stream());
      pipeline::receive(group.engine(), got[message], before, 0, own_stream());
    }
    group.synchronize(own_stream());
    for (int message = 0; message < kMessages; ++message)
      EXPECT_EQ(download<std::int32_t>(got[message]), numbers(before * 10 + message, count(message)));
  });
}

TEST(ExtraTransfers, SessionsReuseTheirBlock) {
  with_groups([](Group& group) {
    constexpr int kCount = 1001;
    const Tensor block = gathers::configure(group.engine(), kRanks * kCount * 4, 1, kBudget, own_stream());
    for (int session = 1; session < 4; ++session) {
      const std::array own{upload(group, numbers(session + group.rank() * kCount, kCount), kInt32, {kCount})};
      gathers::open_session(group.engine());
      EXPECT_EQ(gathers::all_gather(group.engine(), own, own_stream()), std::vector<std::int64_t>{0});
      gathers::close_session(group.engine());
      group.synchronize(own_stream());
      EXPECT_EQ(download<std::int32_t>(block), numbers(session, kRanks * kCount));
    }
  });
}

TEST(ExtraTransfers, FetchesFollowEachWrite) {
  with_groups([](Group& group) {
    constexpr int kHidden = 1100;
    for (const int entries : {5, 5, 400}) {
      const int size = entries * kHidden;
      const Tensor rows = upload(group, numbers(1 + group.rank() * size, size), kInt32, {entries, kHidden});
      const Tensor indices = upload(group, numbers(0, kRanks * entries), kInt32, {entries, kRanks});
      const Tensor out =
          poisoned(group, Tensor::dense(nullptr, kInt32, {entries, kRanks * kHidden}, group.device()), false);
      engram::write(group.engine(), rows, kBudget, kBudget, own_stream());
      const std::int64_t ticket = engram::fetch(group.engine(), {indices, out, {}, {}}, own_stream());
      engram::finish(group.engine(), ticket, own_stream());
      group.synchronize(own_stream());
      EXPECT_EQ(download<std::int32_t>(out), numbers(1, kRanks * size));
    }
  });
}

/// A lane of depth 2 whose steps run as a GPU would run them: unaware of an earlier one's failure.
class QueuedPipe : public ::testing::Test {
 protected:
  QueuedPipe() { host->timeout_ns = 1; }

  /// Returns the failure that the call reported.
  int transfer(bool sends, std::uint64_t number, std::int32_t& value) {
    using namespace protocol;
    const int queue = sends ? kSends : kReceives;
    PipeCall call{};
    call.p2p = {&states.at(queue),
                host.get(),
                reinterpret_cast<std::byte*>(&control),
                queue,
                sends ? kPipelineSend : kPipelineReceive,
                {}};
    call.number = number;
    call.depth = slots.size() - 1;
    call.slots = slots.size();
    call.bytes = sizeof(value);
    call.heard = sends ? &receipts : messages.data();
    call.told = sends ? messages.data() : &receipts;
    call.peer_control = &control;
    const cpu::Machine machine({}, {});
    call.steps = kOpenSlot;
    PipeEnd(machine, call).run();
    std::int32_t& slot = slots.at(call.slot_of(number));
    (sends ? slot : value) = sends ? value : slot;
    call.steps = kCloseSlot;
    PipeEnd(machine, call).run();
    return std::exchange(host->queues[queue], {}).failure.code;
  }

  int send(std::uint64_t number, std::int32_t value) { return transfer(true, number, value); }

  protocol::Control control{};
  std::array<protocol::QueueState, protocol::kQueues> states{};
  std::unique_ptr<protocol::HostLink> host = std::make_unique<protocol::HostLink>();
  std::array<std::int32_t, 3> slots{};
  std::array<protocol::net::Flag, 3> messages{};
  protocol::net::Flag receipts{};
};

TEST_F(QueuedPipe, AMessageThatALaterCopyOverwroteIsNeverPassedOffAsGood) {
  EXPECT_EQ(send(1, 11), protocol::kNoFailure);
  EXPECT_EQ(send(2, 12), protocol::kNoFailure);
  EXPECT_EQ(send(3, 13), protocol::kTimedOut);
  EXPECT_EQ(send(4, 14), protocol::kNoFailure);
  std::int32_t got = 0;
  EXPECT_EQ(transfer(false, 1, got), protocol::kSpoiled);
  EXPECT_EQ(transfer(false, 2, got), protocol::kNoFailure);
  EXPECT_EQ(got, 12);
  EXPECT_EQ(transfer(false, 3, got), protocol::kTimedOut);
}

TEST_F(QueuedPipe, AReceiveBehindOneThatFailedTakesNoMessage) {
  std::int32_t got = 0;
  EXPECT_EQ(transfer(false, 1, got), protocol::kTimedOut);
  send(1, 11);
  transfer(false, 2, got);
  EXPECT_EQ(receipts.stamp, 0);
  EXPECT_EQ(transfer(false, 1, got), protocol::kNoFailure);
  EXPECT_EQ(got, 11);
}

}  // namespace
}  // namespace tokenferry::testing
