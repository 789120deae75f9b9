// A group's life and state. Its collective calls are in calls.cpp.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "module.hpp"
#include "ops/operands.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

/// Runs Python's signal handlers. An exception from one stays set until the call has ended.
bool interrupted() {
  const nb::gil_scoped_acquire acquire;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

void construct(BoundGroup* self, const nb::args& arguments) {
  const Reader read("Group");
  GroupOptions options;
  options.rank = nb::cast<int>(arguments[0]);
  options.size = nb::cast<int>(arguments[1]);
  options.all_gather = [gather = nb::handle(arguments[2])](const std::string& entry) {
    const nb::gil_scoped_acquire acquire;
    std::vector<std::string> entries;
    for (const nb::handle gathered : gather(nb::bytes(entry.data(), entry.size()))) {
      const auto bytes = nb::cast<nb::bytes>(gathered);
      entries.emplace_back(bytes.c_str(), bytes.size());
    }
    return entries;
  };
  options.device = nb::cast<int>(arguments[3]);
  options.timeout = read.number("timeout", arguments[4]);
  options.sms = read.optional_integer("sms", arguments[5]);
  options.arena_bytes = read.optional_integer("arena_bytes", arguments[6]);
  options.staging_bytes = read.optional_integer("staging_bytes", arguments[7]);
  options.mailbox_bytes = read.optional_integer("mailbox_bytes", arguments[8]);
  options.mask_on_timeout = Reader::flag(arguments[9]);
  for (const auto [key, value] : nb::cast<nb::dict>(arguments[10])) {
    options.tuning[nb::str(key).c_str()] = read.integer("a tuning value", value);
  }
  options.ranks_per_node = read.optional_integer("ranks_per_node", arguments[11]);
  options.ucx_library = nb::cast<std::string>(arguments[12]);
  options.interrupted = interrupted;
  const nb::gil_scoped_release release;
  new (self) BoundGroup(options);
}

void count_routing(BoundGroup& self, nb::handle ids, nb::handle per_rank, nb::handle per_expert,
                   nb::handle in_rank, std::uintptr_t stream) {
  const char* operation = "count_routing";
  const Checker check(operation, self.group.device());
  const int ranks = self.group.size();
  const Tensor choices = view(operation, "topk_idx", ids);
  check.tensor("topk_idx", choices, {kInt32, kInt64}, {Checker::kAny, Checker::kAny});
  check.range("the number of tokens", choices.shape[0], 0, kMaxRows);
  check.range("top_k", choices.shape[1], 0, kMaxTopK);
  const auto output = [&](const char* name, nb::handle given, DType dtype,
                          std::initializer_list<std::int64_t> shape) {
    Tensor tensor = view(operation, name, given);
    check.tensor(name, tensor, {dtype}, shape);
    check.dense(name, tensor);
    return tensor;
  };
  const Tensor experts = output("per_expert", per_expert, kInt32, {Checker::kAny});
  check.range("num_experts", experts.shape[0], 1, kMaxExperts);
  const protocol::RoutingCounts counting{
      matrix_of(choices),
      choices.dtype.bytes(),
      static_cast<int>(choices.shape[0]),
      static_cast<int>(choices.shape[1]),
      static_cast<int>(experts.shape[0]),
      ranks,
      protocol::Placement::of(static_cast<int>(experts.shape[0]), ranks),
      experts.as<std::int32_t>(),
      output("per_rank", per_rank, kInt32, {ranks}).as<std::int32_t>(),
      output("in_rank", in_rank, kBool, {choices.shape[0], ranks}).as<std::uint8_t>()};
  const nb::gil_scoped_release release;
  self.group.engine().count_routing(counting, as_stream(stream));
}

}  // namespace

nb::class_<BoundGroup> bind_group(nb::module_& module) {
  nb::class_<BoundGroup> group(module, "Group");
  group.def("__init__", construct)
      .def_prop_ro("calls", [](const BoundGroup& self) { return self.group.engine().calls.load(); })
      .def_prop_ro("sms", [](const BoundGroup& self) { return self.group.engine().default_sms; })
      .def_prop_ro("max_sms", [](const BoundGroup& self) { return self.group.engine().max_sms; })
      .def_prop_ro("fixed_bytes", [](const BoundGroup& self) { return self.group.engine().fixed_bytes; })
      .def_prop_ro("node_sizes", [](const BoundGroup& self) { return self.group.node_sizes(); })
      .def_prop_ro("network_bytes",
                   [](const BoundGroup& self) { return self.group.engine().network_bytes(); })
      .def_prop_ro("transports", [](const BoundGroup& self) { return self.group.engine().transports(); })
      .def_prop_rw(
          "timeout", [](const BoundGroup& self) { return self.group.engine().timeout(); },
          [](BoundGroup& self, nb::handle seconds) {
            self.group.set_timeout(Reader("Group").number("timeout", seconds));
          })
      .def("set_counts_timeout",
           [](BoundGroup& self, double seconds) { self.group.engine().set_counts_timeout(seconds); })
      .def("mask_rank",
           [](BoundGroup& self, nb::handle rank, std::uintptr_t stream) {
             const std::int64_t peer = Reader("mask").integer("rank", rank);
             const nb::gil_scoped_release release;
             self.group.engine().mask(peer, as_stream(stream));
           })
      .def("check", [](BoundGroup& self) { self.group.check(); })
      .def(
          "wait",
          [](BoundGroup& self, std::uintptr_t stream) { self.group.engine().wait(as_stream(stream)); },
          WithoutGil())
      .def(
          "close", [](BoundGroup& self) { self.group.close(); }, WithoutGil())
      .def("local_experts",
           [](const BoundGroup& self, nb::handle experts) {
             return self.group.local_experts(Reader("local_experts").integer("num_experts", experts));
           })
      .def("count_routing", count_routing)
      .def("mask",
           [](BoundGroup& self) {
             Engine& engine = self.group.engine();
             return export_bytes(engine.region_bytes(engine.region.mask, std::int64_t{4} * engine.ranks));
           })
      .def("state", [](BoundGroup& self) {
        Engine& engine = self.group.engine();
        return export_bytes(engine.region_bytes(0, engine.region.state_bytes));
      });
  return group;
}

}  // namespace tokenferry::bindings
