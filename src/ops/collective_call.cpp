#include "ops/collective_call.hpp"

#include <algorithm>

#include "runtime/budget.hpp"

namespace tokenferry {

std::vector<OutputRequest> requests_for(const OutputSpecs& specs, int device, bool shared) {
  std::vector<OutputRequest> requests;
  requests.reserve(specs.size());
  for (const auto& spec : specs) {
    Tensor tensor;
    tensor.dtype = spec.dtype;
    tensor.device = device;
    tensor.dims = static_cast<int>(spec.shape.size());
    std::int64_t row_major = 1;
    for (int dim = tensor.dims - 1; dim >= 0; --dim) {
      tensor.shape.at(dim) = spec.shape[dim];
      tensor.strides.at(dim) = spec.strides.empty() ? row_major : spec.strides[dim];
      row_major *= std::max<std::int64_t>(spec.shape[dim], 1);
    }
    requests.push_back({spec.name, tensor, shared && std::string_view(spec.name) != "plan"});
  }
  return requests;
}

const Tensor& output_named(const std::vector<OutputRequest>& requests, std::string_view name) {
  static const Tensor kAbsent;
  const auto found =
      std::ranges::find_if(requests, [&](const OutputRequest& one) { return name == one.name; });
  return found == requests.end() ? kAbsent : found->tensor;
}

protocol::Algorithm CollectiveCall::select(protocol::Call& call, const PlanState& plan, bool reachable,
                                           bool split) const {
  Engine& engine = scope_.engine;
  const protocol::Algorithm chosen = protocol::select_algorithm(
      call, engine.settings,
      {engine.network(), reachable, split, plan.exact, plan.max_tokens, budget_,
       scope_.member().ranks_on_device, scope_.member().backend->low_latency_shared_bytes()});
  engine.latest_algorithm.store(chosen, std::memory_order_relaxed);
  return chosen;
}

int CollectiveCall::budget_of(const CallOptions& options) const {
  const std::int64_t sms = options.sms.value_or(scope_.engine.default_sms);
  check_.require(sms >= 1, "sms", " is ", sms, "; it must be at least 1");
  return sm_budget(scope_.member(), sms, options.stream);
}

}  // namespace tokenferry
