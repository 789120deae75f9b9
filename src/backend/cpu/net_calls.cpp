#include "backend/cpu/net_calls.hpp"

#include "kernels/internode/combine.hpp"
#include "kernels/internode/dispatch.hpp"
#include "kernels/internode/plan.hpp"

namespace tokenferry::cpu {

void run_across_nodes(Machine& machine, const protocol::Call& call, const protocol::net::Fabric& fabric) {
  using namespace protocol;
  Exchange ex(machine, call);
  if (is_barrier(call.header.shape.operation)) return net::run_barrier(ex, fabric);
  switch (call.header.shape.operation) {
    case kPlan:
      return net::run_plan(ex, fabric);
    case kCombine:
      if (call.element == kBf16) return net::Combine<Machine, kBf16>(ex, fabric).run();
      if (call.element == kFp16) return net::Combine<Machine, kFp16>(ex, fabric).run();
      return net::Combine<Machine, kFp32>(ex, fabric).run();
    default:
      if (call.header.shape.cast != 0) return net::Dispatch<Machine, true>(ex, fabric).run();
      return net::Dispatch<Machine, false>(ex, fabric).run();
  }
}

}  // namespace tokenferry::cpu
