#include "tokenferry/tensor.hpp"

#include <algorithm>

#include "base/checks.hpp"

namespace tokenferry {

std::string DType::name() const {
  if (*this == kBool) return "bool";
  if (*this == kFloat8E4M3) return "float8_e4m3fn";
  static constexpr std::array kFamilies{"int", "uint", "float", "opaque", "bfloat", "complex"};
  if (code < kFamilies.size()) return text(kFamilies.at(code), int{bits});
  return text("float", int{bits}, " (DLPack code ", int{code}, ")");
}

Tensor Tensor::dense(void* data, DType dtype, std::initializer_list<std::int64_t> shape, int device) {
  Checker("Tensor::dense", device)
      .require(shape.size() <= kMaxDims, "shape has ", shape.size(), " dimensions; the limit is ", kMaxDims);
  Tensor tensor;
  tensor.data = data;
  tensor.dtype = dtype;
  tensor.device = device;
  for (const std::int64_t size : shape) tensor.shape.at(tensor.dims++) = size;
  std::int64_t stride = 1;
  for (int dim = tensor.dims - 1; dim >= 0; --dim) {
    tensor.strides.at(dim) = stride;
    stride *= std::max<std::int64_t>(tensor.shape.at(dim), 1);
  }
  return tensor;
}

bool Tensor::is_dense() const {
  if (span_bytes() == 0) return true;
  std::int64_t stride = 1;
  for (int dim = dims - 1; dim >= 0; --dim) {
    if (shape.at(dim) > 1 && strides.at(dim) != stride) return false;
    stride *= shape.at(dim);
  }
  return true;
}

std::int64_t Tensor::span_bytes() const {
  std::int64_t last = 0;
  for (int dim = 0; dim < dims; ++dim) {
    if (shape.at(dim) == 0) return 0;
    last += (shape.at(dim) - 1) * strides.at(dim);
  }
  return (last + 1) * dtype.bytes();
}

}  // namespace tokenferry
