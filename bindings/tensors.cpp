#include "tensors.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/checks.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

constexpr int kDlpackPinnedHost = 3;

nb::handle& exporter() {
  static nb::handle function;
  return function;
}

constexpr std::array kKnownDtypes{kInt32, kInt64, kFloat32, kFloat8E4M3};

nb::handle& known_dtypes() {
  static nb::handle dtypes;
  return dtypes;
}

std::string type_of(nb::handle object) { return nb::type_name(object.type()).c_str(); }

}  // namespace

void set_framework(nb::handle to_dlpack, const nb::tuple& dtypes) {
  exporter() = to_dlpack.inc_ref();
  known_dtypes() = dtypes.inc_ref();
}

nb::handle known_dtype(DType dtype) {
  const auto* found = std::ranges::find(kKnownDtypes, dtype);
  if (found == kKnownDtypes.end()) return {};
  return PyTuple_GetItem(known_dtypes().ptr(), found - kKnownDtypes.begin());
}

Tensor view(const char* operation, const char* name, nb::handle tensor) {
  if (tensor.is_none()) return {};
  const Checker check(operation, kCpu);
  nb::object capsule;
  try {
    capsule = exporter()(tensor);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    check.fail(name, " is a ", type_of(tensor), "; expected a dense tensor on the CPU or a CUDA device");
  }
  const auto* source =
      static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (source == nullptr) throw nb::python_error();

  const int kind = source->device.device_type;
  check.require(
      kind == nb::device::cpu::value || kind == nb::device::cuda::value || kind == kDlpackPinnedHost, name,
      " is on a device that is neither the CPU nor a CUDA device");
  check.require(source->ndim <= Tensor::kMaxDims, name, " has a shape of ", source->ndim,
                " dimensions; the limit is ", Tensor::kMaxDims);
  Tensor result;
  result.data =
      source->data == nullptr ? nullptr : static_cast<std::byte*>(source->data) + source->byte_offset;
  result.dtype = {source->dtype.code, static_cast<std::uint8_t>(source->dtype.bits * source->dtype.lanes)};
  result.device = kind == nb::device::cuda::value ? source->device.device_id : kCpu;
  result.dims = source->ndim;
  std::int64_t dense_stride = 1;
  for (int dim = result.dims - 1; dim >= 0; --dim) {
    result.shape.at(dim) = source->shape[dim];
    // Exporters give any stride to a dimension of one element.
    const bool given = source->strides != nullptr && source->shape[dim] > 1;
    result.strides.at(dim) = given ? source->strides[dim] : dense_stride;
    dense_stride = result.strides.at(dim) * source->shape[dim];
  }
  return result;
}

nb::object export_bytes(const Tensor& bytes) {
  using Owner = std::shared_ptr<void>;
  const nb::capsule keeper(new Owner(bytes.owner),
                           [](void* owner) noexcept { delete static_cast<Owner*>(owner); });
  const bool on_cpu = bytes.device == kCpu;
  return nb::cast(nb::ndarray<nb::array_api>(
      bytes.data, {static_cast<std::size_t>(bytes.span_bytes())}, keeper, {}, nb::dtype<std::uint8_t>(),
      on_cpu ? nb::device::cpu::value : nb::device::cuda::value, on_cpu ? 0 : bytes.device));
}

}  // namespace tokenferry::bindings
