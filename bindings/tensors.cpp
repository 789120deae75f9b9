#include "tensors.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "arguments.hpp"

namespace nb = nanobind;

namespace tokenferry::bindings {
namespace {

constexpr int kDlpackPinnedHost = 3;

/// The start of DLPack's `DLPackExchangeAPI`, which nanobind does not declare. It views a tensor with no
/// Python call and no allocation.
struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  std::array<void*, 4> unused;
  int (*view)(void* object, nb::dlpack::dltensor* out);
};

struct Framework {
  const Exchange* exchange = nullptr;
  std::vector<std::pair<DType, nb::handle>> dtypes;
};

Framework& framework() {
  static Framework instance;
  return instance;
}

[[noreturn]] void refuse_to_view(const Reader& read, const char* name, nb::handle tensor) {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  const nb::object place = nb::getattr(tensor, "device", nb::none());
  const std::string device = place.is_none() ? "cpu" : nb::str(place).c_str();
  const bool reachable = device == "cpu" || device.starts_with("cuda");
  read.refuse(name, (reachable ? "is a " + type_of(tensor) : "is on " + device) +
                        "; expected a dense tensor on the CPU or a CUDA device");
}

}  // namespace

void set_framework(const nb::capsule& exchange, const nb::list& examples) {
  const auto* functions = static_cast<const Exchange*>(exchange.data("dlpack_exchange_api"));
  if (functions->major_version != 1) throw nb::import_error("Tokenferry needs a framework with DLPack 1.x");
  framework().exchange = functions;
  for (const nb::handle example : examples) {
    framework().dtypes.emplace_back(view("import", "an example", example).dtype,
                                    nb::getattr(example, "dtype").release());
  }
}

nb::handle known_dtype(DType dtype) {
  for (const auto& [ours, theirs] : framework().dtypes) {
    if (ours == dtype) return theirs;
  }
  return {};
}

DType known_dtype(nb::handle dtype) {
  for (const auto& [ours, theirs] : framework().dtypes) {
    if (theirs.is(dtype)) return ours;
  }
  return {};
}

Tensor view(const char* operation, const char* name, nb::handle tensor) {
  if (tensor.is_none()) return {};
  const Reader read(operation);
  nb::dlpack::dltensor source;
  if (framework().exchange->view(tensor.ptr(), &source) != 0) refuse_to_view(read, name, tensor);
  const int kind = source.device.device_type;
  if (kind != nb::device::cpu::value && kind != nb::device::cuda::value && kind != kDlpackPinnedHost)
    refuse_to_view(read, name, tensor);
  if (source.ndim > Tensor::kMaxDims) {
    read.refuse(name, "has a shape of " + std::to_string(source.ndim) + " dimensions; the limit is " +
                          std::to_string(Tensor::kMaxDims));
  }
  Tensor result;
  result.data = source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + source.byte_offset;
  result.dtype = {source.dtype.code, static_cast<std::uint8_t>(source.dtype.bits * source.dtype.lanes)};
  result.device = kind == nb::device::cuda::value ? source.device.device_id : kCpu;
  result.dims = source.ndim;
  std::int64_t dense_stride = 1;
  for (int dim = result.dims - 1; dim >= 0; --dim) {
    result.shape.at(dim) = source.shape[dim];
    // Exporters give any stride to a dimension of one element.
    const bool given = source.strides != nullptr && source.shape[dim] > 1;
    result.strides.at(dim) = given ? source.strides[dim] : dense_stride;
    dense_stride = result.strides.at(dim) * source.shape[dim];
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
