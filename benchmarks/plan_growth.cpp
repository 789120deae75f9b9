// How one rank's planning grows with the group. It runs the real planner on the CPU, for one rank whose
// peers' headers and counts are simulated, and takes all sizes from the real layouts.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>
#include <memory>
#include <random>
#include <vector>

#include "backend/cpu/machine.hpp"
#include "comm/net/channels.hpp"
#include "net/network.hpp"
#include "plan/plan.hpp"
#include "runtime/settings.hpp"

namespace {

using namespace tokenferry;
using namespace tokenferry::protocol;

constexpr int kRanksPerNode = 8;
constexpr int kTokens = 4096;
constexpr int kTopK = 8;
constexpr int kRowBytes = 2 * 7168;
constexpr int kRepeats = 21;

class Simulation {
 public:
  explicit Simulation(int ranks) : ranks_(ranks), experts_(std::max(256, 2 * ranks)), ids_(kTokens * kTopK) {
    call_.region = Region::of(ranks, 0, 0);
    call_.base = static_cast<std::byte*>(
        ::mmap(nullptr, call_.region.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::fill_n(at<std::byte*>(call_.base, call_.region.bases), ranks, call_.base);
    std::mt19937 random(ranks);
    for (int32_t& id : ids_) id = static_cast<int32_t>(random() % experts_);
    call_.host = host_.get();
    call_.ranks = ranks;
    call_.half = kWhole;
    call_.placement = Placement::of(experts_, ranks);
    call_.tables = PlanLayout::of(ranks, experts_, call_.placement.experts_on(0));
    plan_.resize(call_.tables.words(kTokens, kTopK) / 4);
    call_.plan = reinterpret_cast<int32_t*>(plan_.data());
    call_.by_top_k = Divisor::of(kTopK);
    call_.by_alignment = Divisor::of(1);
    call_.planning.choices = {reinterpret_cast<std::byte*>(ids_.data()), 4 * kTopK, 4};
    call_.planning.choice_bytes = 4;
    call_.header.tokens = kTokens;
    call_.header.on_device = {.mask_digest = 0, .global_scale = 1};  // As the peers' kernels would post it.
    call_.header.target.row_limit = call_.header.target.token_limit = kMaxRows;
    Fingerprint& agreed = call_.header.fingerprint;
    agreed.operation = kPlan;
    agreed.by_expert_plan = agreed.by_expert = agreed.alignment = 1;
    agreed.experts = experts_;
    agreed.top_k = kTopK;
  }
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation() { ::munmap(call_.base, call_.region.bytes); }

  /// Returns microseconds of processor time, or a negative number if the plan is wrong.
  double plan_once() {
    cpu::Machine machine(scratch_, {});
    Exchange ex(machine, call_);
    const int each = kTokens * kTopK / experts_;
    for (int rank = 1; rank < ranks_; ++rank) {
      *ex.header(call_.base, rank) = call_.header;
      ex.header(call_.base, rank)->fingerprint.plan_id = new_plan_id(ex);
      std::fill_n(ex.counts(call_.base, rank), experts_ + ranks_, each);
      *ex.call_flag(call_.base, call_.region.arrived, rank) = stamp(ex.epoch);
    }
    const std::clock_t start = std::clock();
    run_plan(ex);
    const double time = 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    const auto expected = std::ranges::count(ids_, 0) + int64_t{each} * (ranks_ - 1);
    return call_.plan[call_.tables.expert_counts] == expected ? time : -1;
  }

  void print(double microseconds) const {
    const Settings settings;
    const Region region = Region::of(ranks_, settings.mailbox_bytes, settings.staging_bytes);
    const auto layout =
        tokenferry::net::NetLayout::of(Nodes::of(ranks_, kRanksPerNode, [](int, int) { return true; }), 0,
                                       region, 0, settings.round_bytes, false);
    const int64_t payload = kCallSlots * region.mailbox_slot_bytes +
                            kStagingSlots * region.staging_slot_bytes + region.bounce_bytes;
    Call combine = call_;
    combine.region = region;
    combine.row_bytes = kRowBytes;
    combine.header.fingerprint.operation = kCombine;
    combine.header.fingerprint.partial_sums = 1;
    const auto channels =
        protocol::net::Channels::of(combine, layout.context, true, layout.context.nodes - 1);
    const auto headers =
        int64_t{ranks_ - kRanksPerNode} * (sizeof(Header) + int64_t{4} * (experts_ + ranks_));
    std::printf("| %d | %d | %.0f | %.0f | %.0f | %.1f | %.1f | %d |\n", ranks_, experts_, microseconds,
                static_cast<double>(plan_.size() * sizeof(Route)) / 1024, static_cast<double>(headers) / 1024,
                static_cast<double>(layout.region_bytes - payload) / (1 << 20),
                static_cast<double>(layout.control_bytes) / (1 << 20), channels.tokens);
  }

 private:
  int ranks_;
  int experts_;
  std::vector<int32_t> ids_;
  std::vector<Route> plan_;
  std::unique_ptr<HostLink> host_ = std::make_unique<HostLink>();
  Call call_{};
  alignas(128) std::array<std::byte, kLeastScratchBytes> scratch_{};
};

}  // namespace

int main() {
  std::puts(
      "| Ranks | Experts | Plan, µs | Plan, KiB | Counts sent, KiB | Device metadata, MiB | Host metadata, "
      "MiB | "
      "Most tokens per combine round |\n|---|---|---|---|---|---|---|---|");
  for (int ranks = 2 * kRanksPerNode; ranks <= kMaxRanks; ranks *= 2) {
    Simulation simulation(ranks);
    std::array<double, kRepeats> times{};
    for (double& time : times) time = simulation.plan_once();
    if (std::ranges::min(times) < 0) return std::puts("the plan is wrong"), 1;
    simulation.print(std::ranges::min(times));
  }
}
