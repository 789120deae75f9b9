// The calls beside dispatch and combine, through the public headers alone. The Python suite has the details.
#include <gtest/gtest.h>

#include <numeric>

#include "ranks.hpp"
#include "tokenferry/all_gather.hpp"
#include "tokenferry/engram.hpp"
#include "tokenferry/multihot.hpp"
#include "tokenferry/pipeline.hpp"
#include "tokenferry/routing_counts.hpp"
#include "tokenferry/stream.hpp"
#include "tokenferry/unstable.hpp"

namespace tokenferry::testing {
namespace {

constexpr int kRanks = 3;
using Ints = std::vector<std::int32_t>;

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
    pipeline::configure(group, {.message_bytes = 4 * count(0), .depth = 2}, own_stream());
    for (int message = 0; message < kMessages; ++message) {
      pipeline::send(group, sent[message], (group.rank() + 1) % kRanks, own_stream());
      pipeline::receive(group, got[message], before, own_stream());
    }
    group.synchronize(own_stream());
    for (int message = 0; message < kMessages; ++message)
      EXPECT_EQ(download<std::int32_t>(got[message]), numbers(before * 10 + message, count(message)));
  });
}

TEST(ExtraTransfers, SessionsReuseTheirBlock) {
  with_groups([](Group& group) {
    constexpr int kCount = 1001;
    const Tensor block = all_gather::configure(group, {.session_bytes = kRanks * kCount * 4}, own_stream());
    for (int session = 1; session < 4; ++session) {
      const std::array own{upload(group, numbers(session + group.rank() * kCount, kCount), kInt32, {kCount})};
      all_gather::open_session(group);
      const Tensor foretold = all_gather::next_results(group, std::array{own[0].span_bytes()})[0];
      const Tensor result = all_gather::gather(group, own, own_stream())[0];
      EXPECT_EQ(result.data, block.data);
      EXPECT_EQ(result.data, foretold.data);
      EXPECT_EQ(result.shape[0], kRanks);
      all_gather::close_session(group);
      group.synchronize(own_stream());
      EXPECT_EQ(download<std::int32_t>(result), numbers(session, kRanks * kCount));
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
      engram::write(group, rows, {.fetch_bytes = out.span_bytes()}, own_stream());
      const std::int64_t ticket = engram::fetch(group, {indices, out, {}, {}}, own_stream());
      engram::finish(group, ticket, own_stream());
      group.synchronize(own_stream());
      EXPECT_EQ(download<std::int32_t>(out), numbers(1, kRanks * size));
    }
  });
}

Tensor output(Group& group, DType dtype, std::initializer_list<std::int64_t> shape) {
  return poisoned(group, Tensor::dense(nullptr, dtype, shape, group.device()), false);
}

/// Two tokens of one float per rank, both for the next rank's only expert.
struct Shift {
  explicit Shift(Group& group)
      : sent{static_cast<float>(group.rank()) + 1, static_cast<float>(group.rank()) + 11},
        x(upload(group, sent, kFloat32, {2, 1})) {
    routing.experts = upload(group, Ints(2, (group.rank() + 1) % kRanks), kInt32, {2, 1});
    routing.num_experts = kRanks;
    const auto before = static_cast<float>((group.rank() + kRanks - 1) % kRanks);
    received = {before + 1, before + 11};
    prepare(group, options);
  }

  std::vector<float> sent;
  std::vector<float> received;
  Tensor x;
  Routing routing;
  DispatchOptions options;
};

TEST(SideStreams, EventsOrderCallsWithTheCallersStream) {
  with_groups([](Group& group) {
    const SideStream side(group.device());
    Shift shift(group);
    shift.routing.capacity = 2;
    const auto [got, dispatched] = side.run(Event::record(group.device(), own_stream()), [&](Stream stream) {
      shift.options.stream = stream;
      return group.dispatch(shift.x, shift.routing, shift.options);
    });
    dispatched.wait(own_stream());
    Event::record(group.device(), own_stream()).synchronize();
    EXPECT_EQ(download<float>(got.x), shift.received);

    CombineOptions options;
    options.out = output(group, kFloat32, {2, 1});
    options.stream = side.get();
    side.run(dispatched, [&](Stream) { group.combine(got.x, got.plan, options); }).synchronize();
    EXPECT_EQ(download<float>(options.out), shift.sent);
  });
}

TEST(RoutingCounts, ATokenCountsOncePerRankAndNode) {
  with_groups([](Group& group) {
    const Tensor ids = upload(group, Ints{0, 1, 2, 5, -1, 4, 3, 3, 0}, kInt32, {3, 3});
    CountOptions options;
    options.stream = own_stream();
    options.ranks_per_node = 2;
    const RoutingCounts counts = count_routing(group, ids, 6, options);
    group.synchronize(own_stream());
    EXPECT_EQ(download<std::int32_t>(counts.per_expert), (Ints{2, 1, 1, 2, 1, 1}));
    EXPECT_EQ(download<std::int32_t>(counts.per_rank), (Ints{2, 2, 1}));
    EXPECT_EQ(download<std::int32_t>(counts.per_node), (Ints{2, 1}));
    EXPECT_EQ(download<std::uint8_t>(counts.in_rank), (std::vector<std::uint8_t>{1, 1, 0, 0, 0, 1, 1, 1, 0}));
  });
}

TEST(Multihot, GatherUndoesScatter) {
  run_ranks(1, [](const GroupOptions& options) {
    Group group(options);
    const Tensor ids = upload(group, Ints{2, -1, 1, 1}, kInt32, {2, 2});
    const Tensor chosen = output(group, kBool, {2, 3});
    const Tensor dense = output(group, kFloat32, {2, 3});
    const Tensor back = output(group, kFloat32, {2, 2});
    const Tensor probs = upload(group, std::vector<float>{1, 2, 3, 4}, kFloat32, {2, 2});
    multihot::scatter(ids, probs, chosen, dense, own_stream());
    multihot::gather(ids, dense, back, own_stream());
    group.synchronize(own_stream());
    EXPECT_EQ(download<std::uint8_t>(chosen), (std::vector<std::uint8_t>{0, 0, 1, 0, 1, 0}));
    EXPECT_EQ(download<float>(dense), (std::vector<float>{0, 0, 1, 0, 4, 0}));
    EXPECT_EQ(download<float>(back), (std::vector<float>{1, 0, 0, 4}));
  });
}

TEST(PreparedCalls, OneDroppedBeforeEitherStepFailsOnAllRanksAndKeepsThemInStep) {
  with_groups([](Group& group) {
    const Shift shift(group);
    for (const bool plans : {false, true}) {
      if (group.rank() == 0) {
        const auto call = unstable::prepare_dispatch(group, shift.x, shift.routing, shift.options);
        shift.options.allocate(call->outputs());
        if (plans) {
          EXPECT_FALSE(call->run());
        }
      } else {
        const auto dispatch = [&] {
          const Dispatched got = group.dispatch(shift.x, shift.routing, shift.options);
          group.synchronize(own_stream());
        };
        EXPECT_NE(error_of(dispatch, ErrorCode::kPeerError).find("rank 0"), std::string::npos);
      }
      const Dispatched got = group.dispatch(shift.x, shift.routing, shift.options);
      group.synchronize(own_stream());
      EXPECT_EQ(download<float>(got.x), shift.received);
    }
  });
}

TEST(Names, ErrorsUseTheCallersWhileTheScopeLives) {
  run_ranks(1, [](const GroupOptions& options) {
    Group group(options);
    const auto count = [&] { count_routing(group, output(group, kFloat32, {1, 1}), 1); };
    {
      const unstable::Names names{{{"count_routing", "layout"}, {"ids", "choices"}}, "my."};
      const unstable::NameScope scope(&names);
      EXPECT_EQ(error_of(count, ErrorCode::kInvalidArgument),
                "[layout] choices has dtype my.float32; expected my.int64 or my.int32");
    }
    EXPECT_EQ(error_of(count, ErrorCode::kInvalidArgument),
              "[count_routing] ids has dtype float32; expected int64 or int32");
  });
}

}  // namespace
}  // namespace tokenferry::testing
