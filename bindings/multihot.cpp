#include "tokenferry/multihot.hpp"

#include <nanobind/nanobind.h>

#include <cstdint>

#include "module.hpp"
#include "tensors.hpp"

namespace tokenferry::bindings {

void bind_multihot(nanobind::module_& module) {
  using nanobind::handle;
  static constexpr const char* kCall = "indices_to_multihot";
  module.def("multihot_scatter", [](handle indices, handle probs, handle chosen, handle dense,
                                    std::uintptr_t stream) {
    multihot::scatter(view(kCall, "indices", indices), view(kCall, "probs", probs),
                      view(kCall, "chosen", chosen), view(kCall, "dense", dense), as_stream(stream));
  });
  module.def("multihot_gather", [](handle indices, handle dense, handle probs, std::uintptr_t stream) {
    multihot::gather(view(kCall, "indices", indices), view(kCall, "dense", dense),
                     view(kCall, "probs", probs), as_stream(stream));
  });
}

}  // namespace tokenferry::bindings
