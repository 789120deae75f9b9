#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "module.hpp"
#include "ops/plan_state.hpp"
#include "tensors.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

template <auto kMember>
auto member(const Plan& plan) {
  return plan.state().*kMember;
}

Plan with_storage(const Plan& plan, nb::handle storage) {
  auto state = std::make_shared<PlanState>(plan.state());
  state->adopt_storage(Checker("Plan", state->device), view("Plan", "storage", storage));
  state->origins = {};
  return Plan(std::move(state));
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("by_expert", member<&PlanState::by_expert>)
      .def_prop_ro("exact", member<&PlanState::exact>)
      .def_prop_ro("from_map", member<&PlanState::from_map>)
      .def_prop_ro("tokens", member<&PlanState::tokens>)
      .def_prop_ro("top_k", member<&PlanState::top_k>)
      .def_prop_ro("experts", member<&PlanState::experts>)
      .def_prop_ro("local_experts", member<&PlanState::local_experts>)
      .def_prop_ro("alignment", member<&PlanState::alignment>)
      .def_prop_ro("rows", member<&PlanState::rows>)
      .def_prop_ro("received_tokens", member<&PlanState::token_rows>)
      .def_prop_ro("expert_counts", member<&PlanState::expert_counts>)
      .def("field",
           [](const Plan& plan, std::string_view name) {
             const auto [begin, end, wide] = plan.state().table(name);
             return std::tuple(begin, end, wide);
           })
      .def("with_storage", with_storage);

  module.def("plan_words", [](int ranks, int rank, std::int64_t tokens, int top_k, int experts) {
    const Checker check("plan_words", kCpu);
    check.range("ranks", ranks, 1, kMaxRanks);
    check.range("num_experts", experts, 1, kMaxExperts);
    const int local_experts = protocol::Placement::of(experts, ranks).experts_on(rank);
    return protocol::PlanLayout::of(ranks, experts, local_experts).words(tokens, top_k);
  });
}

}  // namespace tokenferry::bindings
