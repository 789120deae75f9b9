// The collective calls. Arguments are positional, in the order that python/tokenferry/_engine.py passes them.
#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "arguments.hpp"
#include "module.hpp"
#include "runtime/engine.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

/// Python finds a string quickly if it has seen that very object before. `literal` must be one.
nb::handle interned(const char* literal) {
  static std::unordered_map<const char*, nb::handle> strings;
  nb::handle& string = strings[literal];
  if (!string.is_valid()) string = PyUnicode_InternFromString(literal);
  return string;
}

nb::object as_tuple(const std::array<std::int64_t, Tensor::kMaxDims>& values, int count) {
  if (count == 1) return nb::make_tuple(values[0]);
  return count == 2 ? nb::make_tuple(values[0], values[1]) : nb::make_tuple(values[0], values[1], values[2]);
}

/// Calls `callback(names, specs, shared)`, where a spec is a shape, strides and a dtype, and the first
/// `shared` are for peers to write to. Rows and scales are opaque, and may keep the dtype of `x` and
/// `scales`.
void allocate(std::span<OutputRequest> requests, nb::handle callback, nb::handle x, nb::handle scales) {
  const nb::gil_scoped_acquire acquire;
  std::vector<OutputRequest*> sorted;
  sorted.reserve(requests.size());
  for (OutputRequest& request : requests) sorted.push_back(&request);
  const auto unshared = std::ranges::partition(sorted, [](const auto* request) { return request->shared; });
  nb::list names;
  nb::list specs;
  for (const OutputRequest* request : sorted) {
    const Tensor& tensor = request->tensor;
    nb::object dtype = nb::borrow(known_dtype(tensor.dtype));
    if (!dtype.is_valid())
      dtype = (std::string_view(request->name) == "scales" ? scales : x).attr(interned("dtype"));
    names.append(interned(request->name));
    specs.append(
        nb::make_tuple(as_tuple(tensor.shape, tensor.dims), as_tuple(tensor.strides, tensor.dims), dtype));
  }
  const auto addresses = nb::cast<nb::list>(callback(names, specs, unshared.begin() - sorted.begin()));
  for (std::size_t index = 0; index < sorted.size(); ++index) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    sorted[index]->tensor.data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(addresses[index]));
  }
}

/// Takes the arguments one after another.
class Arguments : public Reader {
 public:
  Arguments(const char* operation, const nb::args& arguments) : Reader(operation), arguments_(arguments) {}

  nb::handle next() { return arguments_[position_++]; }
  Tensor next_tensor(const char* name) { return tensor(name, next()); }
  bool next_flag() { return flag(next()); }

  std::optional<Layout> next_layout() {
    const nb::handle value = next();
    if (value.is_none()) return {};
    return layout(value);
  }

  /// Where a call has rows and scales, they are its first argument and the one after the allocator.
  Allocator next_allocator() {
    const nb::handle callback = next();
    const nb::handle x = arguments_[0];
    const nb::handle scales = arguments_[position_];
    return [=](std::span<OutputRequest> requests) { allocate(requests, callback, x, scales); };
  }

  [[nodiscard]] Routing routing(nb::handle object) const {
    if (!nb::hasattr(object, interned("expert_stride"))) {
      check().fail("plan is a ", nb::type_name(object.type()).c_str(), "; expected a Routing or a Plan");
    }
    const auto field = [&](const char* name) { return nb::getattr(object, interned(name)); };
    const auto optional = [&](const char* name) { return optional_integer(name, field(name)); };
    return {tensor("routing.experts", field("experts")),
            optional("num_experts"),
            layout(field("layout")),
            integer("alignment", field("alignment")),
            optional("capacity"),
            optional("expert_stride"),
            optional("max_tokens"),
            optional("top_k")};
  }

  void finish_call(CallOptions& options) {
    options.sms = optional_integer("sms", next());
    options.stream = as_stream(nb::cast<std::uintptr_t>(next()));
  }

  void finish_transfer(TransferOptions& options) {
    options.wait_cycles = next_tensor("wait_cycles");
    options.crossed_bytes = next_tensor("crossed_bytes");
    options.mailbox = next_flag();
    options.split = next_flag();
    finish_call(options);
  }

 private:
  [[nodiscard]] Layout layout(nb::handle value) const {
    return static_cast<Layout>(choice("layout", value, {"by_token", "by_expert"}));
  }

  const nb::args& arguments_;
  std::size_t position_ = 0;
};

Plan plan(BoundGroup& self, const nb::args& given) {
  Arguments arguments("plan", given);
  const Routing routing = arguments.routing(arguments.next());
  PlanOptions options;
  options.allocate = arguments.next_allocator();
  options.add_counts = arguments.next_tensor("add_counts");
  arguments.finish_call(options);
  const nb::gil_scoped_release release;
  return self.group.plan(routing, options);
}

nb::tuple dispatch(BoundGroup& self, const nb::args& given) {
  Arguments arguments("dispatch", given);
  const Tensor x = arguments.next_tensor("x");
  const nb::handle routed = arguments.next();
  DispatchOptions options;
  options.allocate = arguments.next_allocator();
  options.scales = arguments.next_tensor("scales");
  options.weights = arguments.next_tensor("weights");
  options.aux_weights = arguments.next_tensor("aux_weights");
  if (const nb::handle cast = arguments.next(); !cast.is_none()) {
    options.cast = static_cast<Cast>(1 + arguments.choice("cast", cast, {"fp8", "fp8_pow2", "fp8_ue8m0"}));
  }
  options.column_major_scales = arguments.next_flag();
  options.zero_padding = arguments.next_flag();
  options.zero_tail = arguments.next_flag();
  options.layout = arguments.next_layout();
  options.ids = arguments.next_flag();
  options.mask_weights = arguments.next_flag();
  options.sources = arguments.next_flag();
  options.source_stride = arguments.integer("source_stride", arguments.next());
  options.origins = arguments.next_flag();
  options.out = arguments.next_tensor("out");
  options.scatter_out = arguments.next_tensor("scatter_out");
  options.add_counts = arguments.next_tensor("add_counts");
  options.hybrid = arguments.next_flag();
  arguments.finish_transfer(options);

  const auto run = [&](const auto& plan) {
    const nb::gil_scoped_release release;
    return self.group.dispatch(x, plan, options);
  };
  if (nb::isinstance<Plan>(routed))
    return nb::make_tuple(nb::none(), run(nb::cast<const Plan&>(routed)).ticket);
  Dispatched result = run(arguments.routing(routed));
  return nb::make_tuple(std::move(result.plan), result.ticket);
}

std::int64_t combine(BoundGroup& self, const nb::args& given) {
  Arguments arguments("combine", given);
  const Tensor x = arguments.next_tensor("x");
  const auto& plan = nb::cast<const Plan&>(arguments.next());
  CombineOptions options;
  options.allocate = arguments.next_allocator();
  options.weights = arguments.next_tensor("weights");
  const auto biases = nb::cast<nb::tuple>(arguments.next());
  arguments.check().require(biases.size() <= options.bias.size(), "bias has ", biases.size(),
                            " tensors; the limit is 2");
  for (std::size_t index = 0; index < biases.size(); ++index)
    options.bias.at(index) = arguments.tensor("bias", biases[index]);
  options.values = arguments.next_tensor("values");
  options.sum_values = arguments.next_flag();
  options.order = static_cast<Order>(arguments.choice("order", arguments.next(), {"rank", "column"}));
  options.partial_sums = arguments.next_flag();
  if (const nb::handle node_sums = arguments.next(); !node_sums.is_none())
    options.node_sums = Arguments::flag(node_sums);
  options.active = arguments.next_tensor("active");
  options.layout = arguments.next_layout();
  options.out = arguments.next_tensor("out");
  arguments.finish_transfer(options);
  const nb::gil_scoped_release release;
  return self.group.combine(x, plan, options).ticket;
}

}  // namespace

void bind_calls(nb::class_<BoundGroup>& group) {
  group.def("plan", plan)
      .def("dispatch", dispatch)
      .def("combine", combine)
      .def(
          "receive",
          [](BoundGroup& self, std::int64_t ticket, std::uintptr_t stream) {
            self.group.receive(ticket, as_stream(stream));
          },
          WithoutGil())
      .def(
          "barrier", [](BoundGroup& self, std::uintptr_t stream) { self.group.barrier(as_stream(stream)); },
          WithoutGil())
      .def(
          "reject",
          [](BoundGroup& self, std::uintptr_t stream) {
            const Engine::Turn unused(self.group.engine(), "reject", as_stream(stream));
          },
          WithoutGil());
}

}  // namespace tokenferry::bindings
