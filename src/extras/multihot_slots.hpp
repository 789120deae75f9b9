// What the CPU loops and the CUDA kernels of multihot.hpp share.
#pragma once

#include <cstdint>

#include "tokenferry/tensor.hpp"

#ifdef __CUDACC__
#define TOKENFERRY_MULTIHOT_SHARED __host__ __device__
#else
#define TOKENFERRY_MULTIHOT_SHARED
#endif

namespace tokenferry::multihot {

/// A read-only matrix with any strides.
template <class T>
struct Matrix {
  explicit Matrix(const Tensor& tensor)
      : data(tensor.as<const T>()),
        columns(tensor.shape[1]),
        row_stride(tensor.strides[0]),
        column_stride(tensor.strides[1]) {}

  TOKENFERRY_MULTIHOT_SHARED T operator()(std::int64_t row, std::int64_t column) const {
    return data[(row * row_stride) + (column * column_stride)];
  }

  const T* data;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

/// One element of the result of `gather`.
template <class Index, class Bits>
TOKENFERRY_MULTIHOT_SHARED Bits gathered(const Matrix<Index>& indices, const Matrix<Bits>& dense,
                                         std::int64_t row, std::int64_t slot) {
  const Index id = indices(row, slot);
  bool counts = static_cast<std::uint64_t>(std::int64_t{id}) < static_cast<std::uint64_t>(dense.columns);
  for (std::int64_t later = slot + 1; later < indices.columns; ++later) {
    counts &= indices(row, later) != id;
  }
  return counts ? dense(row, id) : Bits{0};
}

/// Calls `visit(Index{}, Bits{})` with the type of the ids and an unsigned type as wide as the values.
template <class Visit>
void with_types(DType index, DType value, const Visit& visit) {
  const auto with_index = [&](auto id) {
    switch (value.bytes()) {
      case 1:
        return visit(id, std::uint8_t{});
      case 2:
        return visit(id, std::uint16_t{});
      case 4:
        return visit(id, std::uint32_t{});
      default:
        return visit(id, std::uint64_t{});
    }
  };
  switch (index.bytes()) {
    case 1:
      return index == kUInt8 ? with_index(std::uint8_t{}) : with_index(std::int8_t{});
    case 2:
      return with_index(std::int16_t{});
    case 4:
      return with_index(std::int32_t{});
    default:
      return with_index(std::int64_t{});
  }
}

// These take checked arguments and a result that is not empty. Only builds with CUDA define them.
void launch_scatter(const Tensor& indices, const Tensor& probs, const Tensor& chosen, const Tensor& dense,
                    Stream stream);
void launch_gather(const Tensor& indices, const Tensor& dense, const Tensor& probs, Stream stream);

}  // namespace tokenferry::multihot
