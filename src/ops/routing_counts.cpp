// The host's part in counting a rank's own routing.
#include "tokenferry/routing_counts.hpp"

#include "ops/collective_call.hpp"
#include "ops/operands.hpp"

namespace tokenferry {
namespace {

class Counter final : public unstable::PreparedCall {
 public:
  Counter(Engine& engine, const Tensor& ids, std::int64_t experts, const CountOptions& options)
      : engine_(engine), check_("count_routing", engine.device), stream_(options.stream) {
    check_.tensor("ids", ids, {kInt64, kInt32}, {Checker::kAny, Checker::kAny});
    check_.range("num_experts", experts, 1, kMaxExperts);
    const std::int64_t tokens = ids.shape[0];
    const std::int64_t top_k = ids.shape[1];
    check_.range("top_k", top_k, 0, kMaxTopK);
    const std::int64_t most = kMaxRows / std::max<std::int64_t>(top_k, 1);
    check_.require(tokens <= most, "ids", " has ", tokens, " tokens; with top_k = ", top_k, " the limit is ",
                   most);
    job_.choices = matrix_of(ids);
    job_.choice_bytes = ids.dtype.bytes();
    job_.tokens = static_cast<int>(tokens);
    job_.top_k = static_cast<int>(top_k);
    job_.experts = static_cast<int>(experts);
    job_.ranks = engine.ranks;
    job_.placement = protocol::Placement::of(job_.experts, engine.ranks);

    OutputSpecs specs{{"per_rank", kInt32, {engine.ranks}, {}},
                      {"per_expert", kInt32, {experts}, {}},
                      {"in_rank", kBool, {tokens, engine.ranks}, {}}};
    if (options.ranks_per_node) {
      check_.range("ranks_per_node", *options.ranks_per_node, 1, kMaxRanks);
      job_.ranks_per_node = static_cast<int>(*options.ranks_per_node);
      specs.push_back({"per_node", kInt32, {protocol::ceil_div(engine.ranks, job_.ranks_per_node)}, {}});
    }
    requests_ = requests_for(specs, engine.device, false);
  }

  [[nodiscard]] RoutingCounts result() const {
    const auto output = [this](const char* name) { return output_named(requests_, name); };
    return {output("per_rank"), output("per_expert"), output("in_rank"), output("per_node")};
  }

  bool run() override {
    for (const OutputRequest& request : requests_) check_.device(request.name, request.tensor);
    const RoutingCounts counts = result();
    job_.per_rank = counts.per_rank.as<std::int32_t>();
    job_.per_expert = counts.per_expert.as<std::int32_t>();
    job_.in_rank = counts.in_rank.as<std::uint8_t>();
    job_.per_node = counts.per_node.as<std::int32_t>();
    engine_.count_routing(job_, stream_);
    return true;
  }

 private:
  Engine& engine_;
  Checker check_;
  Stream stream_;
  protocol::RoutingCounts job_{};
};

}  // namespace

unstable::Prepared unstable::prepare_count(Group& group, const Tensor& ids, std::int64_t num_experts,
                                           const CountOptions& options) {
  return std::make_unique<Counter>(group.engine(), ids, num_experts, options);
}

RoutingCounts count_routing(Group& group, const Tensor& ids, std::int64_t num_experts,
                            const CountOptions& options) {
  Counter counter(group.engine(), ids, num_experts, options);
  if (options.allocate) {
    options.allocate(counter.outputs());
  } else {
    for (OutputRequest& request : counter.outputs()) {
      request.tensor.owner = group.empty(kUInt8, {request.tensor.span_bytes()}).owner;
      request.tensor.data = request.tensor.owner.get();
    }
  }
  counter.run();
  return counter.result();
}

}  // namespace tokenferry
