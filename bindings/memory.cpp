// A group's arena, and the hooks through which PyTorch allocates from it.
#include <nanobind/stl/pair.h>

#include "module.hpp"
#include "runtime/engine.hpp"
#include "tensors.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

nb::object allocate(BoundGroup& self, std::int64_t bytes) {
  Tensor block = Tensor::dense(nullptr, kUInt8, {bytes}, self.group.device());
  {
    const nb::gil_scoped_release release;
    block.owner = self.group.engine().arena()->try_allocate(bytes);
  }
  if (!block.owner) throw Error(ErrorCode::kOutOfMemory, text("the arena has no room for ", bytes, " bytes"));
  block.data = block.owner.get();
  return export_bytes(block);
}

}  // namespace

void bind_memory(nb::module_& module, nb::class_<BoundGroup>& group) {
  nb::module_ memory = module.def_submodule("memory");
  memory.def("pool_functions", [] {
    return std::pair(reinterpret_cast<std::uintptr_t>(&pool::allocate),
                     reinterpret_cast<std::uintptr_t>(&pool::release));
  });
  memory.def("restore_arena", [](std::uintptr_t previous) {
    pool::select(reinterpret_cast<Arena*>(previous));  // NOLINT(performance-no-int-to-ptr)
  });
  group
      .def_prop_ro("quarantines",
                   [](const BoundGroup& self) { return self.group.engine().quarantines.load(); })
      .def_prop_ro("arena_bytes_reserved",
                   [](const BoundGroup& self) {
                     return self.group.engine().arena()->end() - self.group.engine().fixed_bytes;
                   })
      .def("allocate", allocate)
      .def("in_arena",
           [](const BoundGroup& self, nb::handle tensor) {
             return self.group.in_arena(view("in_arena", "tensor", tensor));
           })
      .def("select_arena", [](BoundGroup& self) {
        return reinterpret_cast<std::uintptr_t>(pool::select(self.group.engine().arena().get()));
      });
}

}  // namespace tokenferry::bindings
