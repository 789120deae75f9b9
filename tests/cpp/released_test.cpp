// Every name that the headers of version 0.1.0 released, used as a program of that time would use it.
// Add to this file; never change what it holds.
#include <gtest/gtest.h>

#include <concepts>
#include <set>
#include <tokenferry/error.hpp>
#include <tokenferry/group.hpp>
#include <tokenferry/plan.hpp>
#include <tokenferry/tensor.hpp>
#include <tokenferry/transfer.hpp>

namespace {

namespace tf = tokenferry;
using Count = std::optional<std::int64_t>;

template <class Type, class... Fields>
constexpr bool are(const Fields&... /*fields*/) {
  return (std::same_as<Type, Fields> && ...);
}

static_assert(tf::kMaxRanks >= 1024 && tf::kMaxExperts >= 8192 && tf::kMaxTopK >= 128);
static_assert(tf::kMaxRowBytes >= 1 << 20 && tf::kMaxRows >= (1 << 30) - 1 && tf::Tensor::kMaxDims >= 3);
static_assert(are<tf::DType>(tf::kInt32, tf::kInt64, tf::kUInt8, tf::kFloat16, tf::kFloat32, tf::kFloat64,
                             tf::kBFloat16, tf::kBool, tf::kFloat8E4M3));
static_assert(tf::DType{.code = 4, .bits = 16} == tf::kBFloat16 && tf::kBFloat16.bytes() == 2);
static_assert(are<tf::Cast>(tf::Cast::kNone, tf::Cast::kFp8, tf::Cast::kFp8Pow2, tf::Cast::kFp8Ue8m0));
static_assert(are<tf::Order>(tf::Order::kRank, tf::Order::kColumn));
static_assert(std::derived_from<tf::Error, std::runtime_error> && std::movable<tf::Group> &&
              std::copyable<tf::Plan>);
static_assert(std::derived_from<tf::PlanOptions, tf::CallOptions> &&
              std::derived_from<tf::TransferOptions, tf::CallOptions> &&
              std::derived_from<tf::DispatchOptions, tf::TransferOptions> &&
              std::derived_from<tf::CombineOptions, tf::TransferOptions>);

tf::GroupOptions one_rank() {
  return {.rank = 0,
          .size = 1,
          .all_gather = tf::thread_all_gathers(1).at(0),
          .device = tf::kCpu,
          .timeout = 30,
          .sms = 2,
          .arena_bytes = 64 << 20,
          .staging_bytes = 6 << 20,
          .mailbox_bytes = tf::Group::mailbox_bytes_for(2, 1, 8, 0, 1),
          .mask_on_timeout = false,
          .tuning = std::map<std::string, std::int64_t>{},
          .ranks_per_node = 1,
          .ucx_library = "",
          .interrupted = [] { return false; }};
}

TEST(Released, ErrorsKeepTheirCodes) {
  using enum tf::ErrorCode;
  const std::set codes{kInvalidArgument, kMismatch,    kPeerError,   kPeerLost,
                       kTimeout,         kOutOfMemory, kInterrupted, kSystem};
  EXPECT_EQ(codes.size(), 8);
  EXPECT_EQ(tf::Error(kTimeout, "late").code(), kTimeout);
}

TEST(Released, OptionsKeepTheirTypesAndDefaults) {
  const tf::DispatchOptions d;
  EXPECT_TRUE(are<tf::Tensor>(d.out, d.wait_cycles, d.crossed_bytes, d.scales, d.weights, d.aux_weights,
                              d.scatter_out, d.add_counts, tf::PlanOptions{}.add_counts));
  EXPECT_TRUE(are<tf::Stream>(d.stream) && are<Count>(d.sms) && are<tf::Allocator>(d.allocate) &&
              are<std::optional<tf::Layout>>(d.layout));
  EXPECT_TRUE(d.ids && d.mask_weights && d.hybrid && d.cast == tf::Cast::kNone && d.source_stride == 0);
  EXPECT_FALSE(d.mailbox || d.split || d.column_major_scales || d.zero_padding || d.zero_tail || d.sources ||
               d.origins);

  const tf::CombineOptions c;
  EXPECT_TRUE(are<tf::Tensor>(c.weights, c.bias[0], c.bias[1], c.values, c.active));
  EXPECT_TRUE(!c.sum_values && c.order == tf::Order::kRank && c.partial_sums && c.node_sums == std::nullopt);

  const tf::Dispatched got;
  const tf::Combined sums;
  EXPECT_TRUE(are<tf::Tensor>(got.x, got.scales, got.ids, got.weights, got.aux_weights, got.sources,
                              got.origins, sums.x, sums.values));
}

TEST(Released, EveryCallWorks) {
  tf::Group group(one_rank());
  group.set_timeout(60);
  EXPECT_EQ(std::tuple(group.rank(), group.size(), group.device()), std::tuple(0, 1, tf::kCpu));
  EXPECT_EQ(group.node_sizes(), std::vector{1});
  EXPECT_EQ(group.local_experts(2), std::pair(0, 2));

  std::array<std::int32_t, 2> ids{1, 0};
  const tf::Routing routing{.experts = tf::Tensor::dense(ids.data(), tf::kInt32, {2, 1}, tf::kCpu),
                            .num_experts = 2,
                            .layout = tf::Layout::kByExpert,
                            .alignment = 1,
                            .capacity = Count{},
                            .expert_stride = Count{},
                            .max_tokens = 2,
                            .top_k = Count{}};
  const tf::Plan plan = group.plan(routing, tf::PlanOptions{});
  EXPECT_NE(plan.layout(), tf::Layout::kByToken);
  EXPECT_EQ((std::array{plan.tokens(), plan.top_k(), plan.experts(), plan.local_experts(), plan.rows()}),
            (std::array{2, 1, 2, 2, 2}));
  EXPECT_EQ(plan.tokens_per_expert(), (std::vector{1, 1}));
  EXPECT_EQ(plan.table("expert_counts").as<int>()[1], 1);
  EXPECT_EQ(plan.table("expert_offsets").as<int>()[2], 2);
  EXPECT_EQ(plan.table("rank_offsets").as<int>()[1], 2);
  EXPECT_EQ(plan.table("overflow").as<int>()[0], 0);

  const tf::Tensor x = group.empty(tf::kFloat32, {2, 1});
  EXPECT_TRUE(x && x.owner && x.is_dense() && group.in_arena(x) && x.dtype.name() == "float32");
  EXPECT_TRUE(x.device == tf::kCpu && x.dims == 2 && x.shape[0] == 2 && x.strides[0] == 1);
  EXPECT_EQ(x.span_bytes(), 8);
  x.as<float>()[0] = 3;
  x.as<float>()[1] = 5;

  std::array<float, 2> rows{};
  tf::DispatchOptions own_rows;
  own_rows.allocate = [&](std::span<tf::OutputRequest> requests) {
    for (tf::OutputRequest& request : requests) {
      request.tensor.owner = group.empty(tf::kUInt8, {request.tensor.span_bytes()}).owner;
      const bool is_rows = request.shared && std::string_view(request.name) == "x";
      request.tensor.data = is_rows ? rows.data() : request.tensor.owner.get();
    }
  };
  group.dispatch(x, plan, own_rows);
  EXPECT_EQ(rows, (std::array{5.F, 3.F}));

  tf::Routing fixed = routing;
  fixed.capacity = 2;
  tf::DispatchOptions sending;
  sending.split = sending.origins = true;
  const tf::Dispatched got = group.dispatch(x, fixed, sending);
  group.receive(got.ticket);
  tf::CombineOptions summing;
  summing.split = true;
  const tf::Combined sums = group.combine(got.x, got.plan, summing);
  group.receive(sums.ticket, tf::Stream{});
  EXPECT_EQ(sums.x.as<float>()[0], 3);

  group.barrier();
  group.synchronize();
  group.check();
  EXPECT_THROW(group.mask(1), tf::Error);
  group.close();
}

}  // namespace
