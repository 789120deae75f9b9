// The calls that only `ElasticBuffer` offers: the pipeline, all-gathers and Engram's tables.
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "extras/all_gather.hpp"
#include "extras/engram.hpp"
#include "extras/pipeline.hpp"
#include "module.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

void pp_set_config(BoundGroup& self, nb::handle bytes, nb::handle inflight, std::int64_t budget,
                   std::uintptr_t stream) {
  const Reader read("pp_set_config");
  const std::int64_t message_bytes = read.integer("num_max_tensor_bytes", bytes);
  const std::int64_t depth = read.integer("num_max_inflight_tensors", inflight);
  const nb::gil_scoped_release release;
  pipeline::configure(self.group.engine(), message_bytes, depth, budget, as_stream(stream));
}

template <bool kSends>
void pp_transfer(BoundGroup& self, nb::handle bytes, nb::handle rank, nb::handle budget,
                 std::uintptr_t stream) {
  const Reader read(kSends ? "pp_send" : "pp_recv");
  const Tensor tensor = read.tensor("t", bytes);
  const std::int64_t peer = read.integer(kSends ? "dst_rank_idx" : "src_rank_idx", rank);
  const std::int64_t sms = read.integer("num_sms", budget);
  const nb::gil_scoped_release release;
  (kSends ? pipeline::send : pipeline::receive)(self.group.engine(), tensor, peer, sms, as_stream(stream));
}

nb::object agrs_set_config(BoundGroup& self, nb::handle bytes, nb::handle count, std::int64_t budget,
                           std::uintptr_t stream) {
  const Reader read("agrs_set_config");
  const std::int64_t session_bytes = read.integer("num_max_session_bytes", bytes);
  const std::int64_t session_gathers = read.integer("num_max_all_gathers_per_session", count);
  Tensor block;
  {
    const nb::gil_scoped_release release;
    block =
        gathers::configure(self.group.engine(), session_bytes, session_gathers, budget, as_stream(stream));
  }
  return export_bytes(block);
}

std::vector<std::int64_t> all_gather(BoundGroup& self, const nb::list& inputs, std::uintptr_t stream) {
  std::vector<Tensor> tensors;
  for (const nb::handle input : inputs) tensors.push_back(view("all_gather", "t", input));
  const nb::gil_scoped_release release;
  return gathers::all_gather(self.group.engine(), tensors, as_stream(stream));
}

void engram_write(BoundGroup& self, nb::handle storage, std::int64_t table_budget, std::int64_t result_budget,
                  std::uintptr_t stream) {
  const Tensor rows = view("engram_write", "storage", storage);
  const nb::gil_scoped_release release;
  engram::write(self.group.engine(), rows, table_budget, result_budget, as_stream(stream));
}

/// Takes the tensors of engram::Operands, then the stream.
std::int64_t engram_fetch(BoundGroup& self, const nb::args& arguments) {
  const Reader read("engram_fetch");
  const engram::Operands operands{read.tensor("indices", arguments[0]), read.tensor("data", arguments[1]),
                                  read.tensor("sf", arguments[2]), read.tensor("sf", arguments[3])};
  const Stream stream = as_stream(nb::cast<std::uintptr_t>(arguments[4]));
  const nb::gil_scoped_release release;
  return engram::fetch(self.group.engine(), operands, stream);
}

/// The copy that the pipeline and all-gathers make, alone: the benchmark's ceiling for them.
void copy_without_sms(BoundGroup& self, nb::handle to, nb::handle from, std::uintptr_t stream) {
  const Tensor target = view("copy", "target", to);
  const Tensor source = view("copy", "source", from);
  const nb::gil_scoped_release release;
  const Engine::PointToPointTurn turn(self.group.engine(), "copy");
  turn.check.require(target.span_bytes() == source.span_bytes(), "target has ", target.span_bytes(),
                     " bytes but source has ", source.span_bytes());
  turn.member().backend->copy_without_sms(target.data, source.data, source.span_bytes(), as_stream(stream));
}

}  // namespace

void bind_extras(nb::class_<BoundGroup>& group) {
  group.def("pp_set_config", pp_set_config)
      .def("pp_send", pp_transfer<true>)
      .def("pp_recv", pp_transfer<false>)
      .def("agrs_set_config", agrs_set_config)
      .def(
          "agrs_open", [](BoundGroup& self) { gathers::open_session(self.group.engine()); }, WithoutGil())
      .def(
          "agrs_close", [](BoundGroup& self) { gathers::close_session(self.group.engine()); }, WithoutGil())
      .def(
          "agrs_places",
          [](BoundGroup& self, const std::vector<std::int64_t>& sizes) {
            return gathers::next_places(self.group.engine(), sizes);
          },
          WithoutGil())
      .def("all_gather", all_gather)
      .def("copy_without_sms", copy_without_sms)
      .def("engram_write", engram_write)
      .def("engram_fetch", engram_fetch)
      .def(
          "engram_finish",
          [](BoundGroup& self, std::int64_t ticket, std::uintptr_t stream) {
            engram::finish(self.group.engine(), ticket, as_stream(stream));
          },
          WithoutGil());
}

}  // namespace tokenferry::bindings
