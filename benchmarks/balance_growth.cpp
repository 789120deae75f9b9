// How the balancing step grows with the group: `balance_growth [cuda]`. More ranks than a GPU has SMs cannot
// run together, so it runs the real kernel for one rank, whose peers' headers and counts are simulated.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

#include "comm/replica_calls.hpp"
#include "comm/waiting.hpp"
#include "runtime/call_scope.hpp"

namespace {

using namespace tokenferry;
using namespace tokenferry::protocol;

constexpr int kExperts = 256;
constexpr int kTopK = 8;
constexpr int kSpares = 2;
constexpr int kMostBlocks = 16;

/// Popularity falls as 1 / (rank + 5), in a random order: the hottest expert has about 12 times the mean.
std::vector<int32_t> skewed_ids(int tokens) {
  std::mt19937 random(tokens);
  std::vector<double> weights(kExperts);
  for (int expert = 0; expert < kExperts; ++expert) weights[expert] = 1.0 / (expert + 5);
  std::ranges::shuffle(weights, random);
  std::discrete_distribution<int32_t> draw(weights.begin(), weights.end());
  std::vector<int32_t> ids(std::size_t{kTopK} * tokens);
  std::ranges::generate(ids, [&] { return draw(random); });
  return ids;
}

class Simulation {
 public:
  Simulation(Group& group, int ranks, int tokens) : group_(group), ids_(skewed_ids(tokens)) {
    const Engine::PointToPointScope scope(group.engine(), "balance_growth");
    backend_ = scope.member().backend.get();
    call_.host = scope.member().link.get();
    call_.region = Region::of(ranks, 0, 0);
    call_.ranks = ranks;
    call_.half = kWhole;
    call_.placement = Placement::of(kExperts, ranks);
    call_.tables = PlanLayout::of(ranks, kExperts + ranks * kSpares, kExperts / ranks + kSpares);
    call_.by_top_k = Divisor::of(kTopK);
    call_.by_alignment = Divisor::of(1);
    call_.planning.choice_bytes = 4;
    call_.header.tokens = tokens;
    call_.header.on_device = {.mask_digest = 0, .global_scale = 1};  // As the peers' kernels would post it.
    call_.header.target.row_limit = kMaxRows;
    Fingerprint& agreed = call_.header.fingerprint;
    agreed.operation = kPlan;
    agreed.alignment = 1;
    agreed.experts = kExperts;
    agreed.top_k = kTopK;
    agreed.replicas = kSpares;
  }

  /// Returns the microseconds of a call, and sets the copies that it makes.
  double run(int& copies) {
    call_.base = allocate<std::byte>(call_.region.bytes);
    call_.plan = allocate<int32_t>(call_.tables.words(call_.header.tokens, kTopK));
    call_.out = {allocate<int32_t>(kExperts + kSpares), allocate<int32_t>(int64_t{call_.ranks} * kSpares),
                 allocate<int32_t>(std::ssize(ids_))};
    call_.planning.choices = {allocate<std::byte>(4 * std::ssize(ids_)), int64_t{4} * kTopK, 4};
    backend_->copy(call_.planning.choices.data, ids_.data(), 4 * std::ssize(ids_), nullptr);
    const std::vector<std::byte> region = region_with_peers();
    backend_->copy(call_.base, region.data(), std::ssize(region), nullptr);
    const double microseconds = (best_seconds(kCallSlots) - best_seconds(0)) / kCallSlots * 1e6;
    std::vector<int32_t> held(std::size_t{kSpares} * call_.ranks);
    backend_->copy(held.data(), call_.out.copies, 4 * std::ssize(held), nullptr);
    group_.synchronize();
    copies = static_cast<int>(std::ranges::count_if(held, [](int32_t expert) { return expert >= 0; }));
    return microseconds;
  }

 private:
  template <class T>
  T* allocate(int64_t count) {
    return memory_.emplace_back(group_.empty(kUInt8, {count * int64_t{sizeof(T)}})).template as<T>();
  }

  /// Every peer has arrived, with this rank's counts, in one call of each slot.
  [[nodiscard]] std::vector<std::byte> region_with_peers() const {
    const Region& region = call_.region;
    std::vector<std::byte> image(region.bytes);
    std::fill_n(at<std::byte*>(image.data(), region.bases), call_.ranks, call_.base);
    for (uint64_t epoch = 1; epoch <= kCallSlots; ++epoch) {
      for (int64_t rank = 1; rank < call_.ranks; ++rank) {
        const int64_t index = slot_of(epoch) * call_.ranks + rank;
        at<uint64_t>(image.data(), region.arrived)[index] = stamp(epoch);
        Header& header = at<Header>(image.data(), region.headers)[index] = call_.header;
        header.fingerprint.plan_id = static_cast<int32_t>(epoch) + 1;
        int32_t* counts =
            at<int32_t>(image.data(), region.counts + slot_of(epoch) * region.counts_slot_bytes);
        for (const int32_t id : ids_) ++counts[rank * (kExperts + call_.ranks) + id];
      }
    }
    return image;
  }

  /// Of setting the epoch back and making `calls` calls.
  [[nodiscard]] double best_seconds(int calls) const {
    const int rounds = group_.device() == kCpu ? 2 : 100;
    const int blocks = std::min(ceil_div(static_cast<int>(ids_.size()), kChoicesPerPlanner), kMostBlocks);
    double best = 1e9;
    for (int repeat = 0; repeat < 5; ++repeat) {
      const auto start = std::chrono::steady_clock::now();
      for (int round = 0; round < rounds; ++round) {
        // Nobody is masked, so that word is zero.
        backend_->copy(&control_of(call_.base)->epoch, call_.base + call_.region.mask, 8, nullptr);
        for (int call = 0; call < calls; ++call) backend_->launch(call_, blocks, nullptr);
      }
      group_.synchronize();
      best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best / rounds;
  }

  Group& group_;
  Backend* backend_ = nullptr;
  std::vector<int32_t> ids_;
  std::vector<Tensor> memory_;
  BalanceCall call_{};
};

}  // namespace

int main(int count, char** arguments) {
  GroupOptions options;
  options.all_gather = thread_all_gathers(1)[0];
  options.device = count > 1 && std::string_view(arguments[1]) == "cuda" ? 0 : kCpu;
  options.timeout = 5;
  Group group(options);
  std::puts("| Ranks | Tokens | Copies | Balancing, µs |\n|---|---|---|---|");
  for (const int ranks : {8, 64, 256}) {
    for (const int tokens : {512, 4096}) {
      int copies = 0;
      const double microseconds = Simulation(group, ranks, tokens).run(copies);
      std::printf("| %d | %d | %d | %.1f |\n", ranks, tokens, copies, microseconds);
    }
  }
}
