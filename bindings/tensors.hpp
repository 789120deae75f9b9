// Tensors cross the binding as DLPack, so the module does not link PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "tokenferry/tensor.hpp"

namespace tokenferry::bindings {

/// Registers the framework by its DLPack exchange capsule, and by one tensor of each dtype that the engine
/// may choose for an output.
void set_framework(const nanobind::capsule& exchange, const nanobind::list& examples);

/// One of those dtypes as the framework's object, or a null handle; and back, or an absent dtype.
nanobind::handle known_dtype(DType dtype);
DType known_dtype(nanobind::handle dtype);

/// Views a Python tensor, which the caller keeps alive. None gives an absent tensor.
Tensor view(const char* operation, const char* name, nanobind::handle tensor);

/// Returns an object for `from_dlpack` that keeps `bytes.owner` alive.
nanobind::object export_bytes(const Tensor& bytes);

inline Stream as_stream(std::uintptr_t handle) {
  return reinterpret_cast<Stream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tokenferry::bindings
