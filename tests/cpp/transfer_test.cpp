// Seeded shapes and routings through every way of moving rows, against plain loops.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "backend/cpu/formats.hpp"
#include "ranks.hpp"
#include "runtime/engine.hpp"

namespace tokenferry::testing {
namespace {

using cpu::Bf16;
using Row = std::vector<std::uint16_t>;

/// Every rank builds the whole problem from its seed.
struct Problem {
  int ranks;
  std::int64_t experts;
  std::int64_t top_k;
  std::int64_t hidden;
  std::int64_t alignment;
  bool by_expert;
  bool exact;
  bool for_decode;
  std::vector<std::vector<std::int32_t>> ids;

  /// A `decode` problem is one that the low-latency algorithm admits.
  Problem(int rank_count, unsigned seed, bool decode = false) : ranks(rank_count), for_decode(decode) {
    std::mt19937 random(seed);
    const auto one_of = [&](std::initializer_list<int> options) {
      return options.begin()[random() % options.size()];
    };
    experts = one_of({1, 7, 16, 70});
    top_k = one_of({1, 2, 6, decode ? 8 : 40});
    hidden = decode ? one_of({16, 256, 2880, 7168}) : one_of({7, 256, 1000, 7168});
    alignment = one_of({1, 4});
    by_expert = seed % 2 == 0;
    exact = !decode && seed / 2 % 2 == 0;
    for (int rank = 0; rank < ranks; ++rank) {
      auto& own =
          ids.emplace_back(top_k * (hidden * top_k > 50'000 ? one_of({0, 3}) : one_of({0, 5, 33, 120})));
      for (auto& id : own) id = static_cast<int>(random() % (experts + 1)) - 1;
      for (auto id = own.begin(); decode && id != own.end(); ++id) {
        if (std::find(id - (id - own.begin()) % top_k, id, *id) != id) *id = -1;
      }
    }
  }

  [[nodiscard]] std::int64_t tokens(int rank) const { return std::ssize(ids[rank]) / top_k; }

  [[nodiscard]] int rank_of(int expert) const {
    for (int rank = 0; expert >= 0; ++rank) {
      expert -= static_cast<int>(experts / ranks) + (rank < experts % ranks ? 1 : 0);
      if (expert < 0) return rank;
    }
    return -1;
  }

  [[nodiscard]] Row row(int rank, std::int64_t token) const {
    Row values(hidden);
    for (int i = 0; i < hidden; ++i)
      values[i] = Bf16::narrow(static_cast<float>((rank * 977 + token * 131 + i) % 509) / 7 - 30);
    return values;
  }

  [[nodiscard]] static float weight(std::int64_t choice) {
    return 0.3F + static_cast<float>(choice % 11) / 9;
  }

  /// The rows that `rank` receives, padding included.
  [[nodiscard]] Row received(int rank) const {
    Row rows;
    const auto add = [&](auto wanted, bool once) {
      for (int source = 0; source < ranks; ++source) {
        for (std::int64_t token = 0; token < tokens(source); ++token) {
          auto copies =
              std::count_if(&ids[source][token * top_k], &ids[source][token * top_k] + top_k, wanted);
          for (copies = once ? std::min<std::ptrdiff_t>(copies, 1) : copies; copies > 0; --copies) {
            std::ranges::copy(row(source, token), std::back_inserter(rows));
          }
        }
      }
    };
    if (!by_expert) add([&](int id) { return rank_of(id) == rank; }, true);
    for (int expert = 0; by_expert && expert < experts; ++expert) {
      if (rank_of(expert) != rank) continue;
      add([&](int id) { return id == expert; }, false);
      while (rows.size() / hidden % alignment != 0) rows.resize(rows.size() + hidden);
    }
    return rows;
  }

  /// The sums when every expert returns its rows unchanged.
  [[nodiscard]] Row combined(int rank) const {
    Row sums;
    for (std::int64_t token = 0; token < tokens(rank); ++token) {
      std::vector<std::vector<float>> weights(ranks);
      for (std::int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
        if (ids[rank][choice] >= 0) weights[rank_of(ids[rank][choice])].push_back(weight(choice));
      }
      for (const std::uint16_t value : row(rank, token)) {
        float total = 0;
        for (const auto& on_rank : weights) {
          float partial = 0;
          for (const float factor : on_rank)
            partial = by_expert ? std::fma(factor, Bf16::widen(value), partial) : Bf16::widen(value);
          total += Bf16::widen(Bf16::narrow(partial));
        }
        sums.push_back(Bf16::narrow(total));
      }
    }
    return sums;
  }
};

struct Way {
  const char* name;
  bool split;
  void (*configure)(GroupOptions&);
  bool decode = false;
};

void go_direct(GroupOptions& options) { options.tuning = {{"eager_bytes", 0}}; }

void use_two_stages(GroupOptions& options) {
  options.tuning = {
      {"eager_bytes", 0}, {"small_batch_bytes", 0}, {"round_bytes", 20'000}, {"bounce_bytes", 0}};
}

void tag_up_to(GroupOptions& options, std::int64_t bytes) {
  options.tuning = {
      {"tagged_dispatch_bytes", bytes}, {"tagged_combine_bytes", bytes}, {"tagged_arena_bytes", bytes}};
  if (bytes != 0) options.staging_bytes = 192 << 20;
}

void widen_mailbox(GroupOptions& options) { options.mailbox_bytes = 64 << 20; }

constexpr std::array kWays{
    Way{"defaults", false, [](GroupOptions& /*options*/) {}},
    Way{"direct", false, go_direct},
    Way{"two_stages", false, use_two_stages},
    Way{"one_rank_staged", false,
        [](GroupOptions& options) {
          use_two_stages(options);
          if (options.rank == 1) options.arena_bytes = 0;
        }},
    Way{"one_rank_bounced", false,
        [](GroupOptions& options) {
          if (options.rank == 1) options.arena_bytes = 0;
        }},
    Way{"sliced", false,
        [](GroupOptions& options) {
          go_direct(options);
          options.arena_bytes = 0;
          options.staging_bytes = 36 << 10;
          options.tuning["bounce_bytes"] = 0;
          options.sms = 2;
        }},
    Way{"split", true, widen_mailbox},
    Way{"low_latency_packets", false, [](GroupOptions& options) { tag_up_to(options, 1 << 30); }, true},
    Way{"low_latency_direct", false, [](GroupOptions& options) { tag_up_to(options, 0); }, true},
    Way{"low_latency_split", true, widen_mailbox, true},
};

void check_round_trip(Group& group, const Problem& problem, bool split) {
  const int rank = group.rank();
  const std::int64_t tokens = problem.tokens(rank);
  const Row expected = problem.received(rank);
  Row rows;
  for (int token = 0; token < tokens; ++token)
    std::ranges::copy(problem.row(rank, token), std::back_inserter(rows));
  std::vector<float> weights(tokens * problem.top_k);
  for (int choice = 0; choice < std::ssize(weights); ++choice) weights[choice] = Problem::weight(choice);

  Routing routing;
  routing.experts = upload(group, problem.ids[rank], kInt32, {tokens, problem.top_k});
  routing.num_experts = problem.experts;
  routing.layout = problem.by_expert ? Layout::kByExpert : Layout::kByToken;
  routing.alignment = problem.alignment;
  if (problem.for_decode) routing.max_tokens = 120;
  if (split || !problem.exact) routing.capacity = std::ssize(expected) / problem.hidden;
  DispatchOptions sending;
  prepare(group, sending);
  sending.weights = upload(group, weights, kFloat32, {tokens, problem.top_k});
  sending.zero_padding = true;
  sending.split = split;
  const Tensor x = upload(group, rows, kBFloat16, {tokens, problem.hidden});
  const Dispatched received = group.dispatch(x, routing, sending);
  if (split) group.receive(received.ticket, own_stream());
  group.synchronize(own_stream());
  EXPECT_TRUE(download<std::uint16_t>(received.x) == expected);

  CombineOptions summing;
  prepare(group, summing);
  if (problem.by_expert) summing.weights = sending.weights;
  if (!problem.for_decode) summing.values = received.weights;
  summing.split = split;
  const Combined sums = group.combine(received.x, received.plan, summing);
  if (split) group.receive(sums.ticket, own_stream());
  group.synchronize(own_stream());
  EXPECT_TRUE(download<std::uint16_t>(sums.x) == problem.combined(rank));
  if (problem.for_decode) {
    const Tensor outside_arena = upload(group, expected, kBFloat16, {received.x.shape[0], problem.hidden});
    const Combined again = group.combine(outside_arena, received.plan, summing);
    if (split) group.receive(again.ticket, own_stream());
    group.synchronize(own_stream());
    EXPECT_TRUE(download<std::uint16_t>(again.x) == problem.combined(rank));
  }
  for (int choice = 0; choice < std::ssize(weights); ++choice)
    weights[choice] *= problem.ids[rank][choice] < 0 ? 0 : 1;
  if (!problem.for_decode) {
    EXPECT_EQ(download<float>(sums.values), weights);
  }

  // A cast has another kernel. Its bits are checked in the Python suite; here, that it keeps each value.
  sending.cast = Cast::kFp8;
  const Dispatched narrow =
      problem.for_decode ? group.dispatch(x, routing, sending) : group.dispatch(x, received.plan, sending);
  if (split) group.receive(narrow.ticket, own_stream());
  group.synchronize(own_stream());
  const auto bytes = download<std::uint8_t>(narrow.x);
  const auto scales = download<float>(narrow.scales);
  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    const float scale = scales[i / problem.hidden * narrow.scales.shape[1] + i % problem.hidden / 128];
    const float value = Bf16::widen(expected[i]);
    const int nearest = cpu::narrow_to_e4m3(value == 0 ? value : value / scale);
    wrong += std::abs(bytes[i] - nearest) > 1 ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0);
}

class Transfer : public ::testing::TestWithParam<Way> {};

TEST_P(Transfer, MatchesPlainLoops) {
  constexpr unsigned kSeeds = 8;
  run_ranks(3, [](GroupOptions options) {
    GetParam().configure(options);
    if (!GetParam().decode) options.tuning["decode_tokens"] = 0;
    Group group(options);
    // compute-sanitizer knows only the memory that was mapped when a kernel started, so grow the arena first.
    group.empty(kUInt8, {128 << 20});
    options.all_gather("");
    for (unsigned seed = 0; seed < kSeeds; ++seed) {
      SCOPED_TRACE(seed);
      check_round_trip(group, Problem(group.size(), seed, GetParam().decode), GetParam().split);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(EveryWay, Transfer, ::testing::ValuesIn(kWays),
                         [](const auto& way) { return way.param.name; });

TEST(Epochs, WrapAround) {
  static constexpr std::uint64_t kNearTheEnd = (1ULL << 36U) - 8;
  run_ranks(2, [](GroupOptions options) {
    use_two_stages(options);
    Group group(options);
    copy_bytes(group.engine().memory.region_bytes(0, 8).data, &kNearTheEnd, sizeof(kNearTheEnd));
    for (unsigned seed = 0; seed < 6; ++seed) check_round_trip(group, Problem(group.size(), seed), false);
    EXPECT_LT(download<std::uint64_t>(group.engine().memory.region_bytes(0, 8)).at(0) - (1ULL << 32U), 100);
  });
}

}  // namespace
}  // namespace tokenferry::testing
