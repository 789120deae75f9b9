// A thread makes one element of the result. So every element is written once, in coalesced stores, with no
// fill beforehand and no race between repeated ids. A row's ids are shared through the L1 cache.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "backend/cuda/driver.hpp"
#include "extras/multihot_slots.hpp"

namespace tokenferry::multihot {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMaxBlocks = std::int64_t{1} << 20;

__device__ std::int64_t first_element() { return (std::int64_t{blockIdx.x} * kThreads) + threadIdx.x; }
__device__ std::int64_t grid_threads() { return std::int64_t{gridDim.x} * kThreads; }

template <class Index, class Bits>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(Matrix<Index> indices, Matrix<Bits> probs, std::int64_t elements, std::int64_t experts,
                   bool* __restrict__ chosen, Bits* __restrict__ dense) {
  for (std::int64_t element = first_element(); element < elements; element += grid_threads()) {
    const std::int64_t row = element / experts;
    const std::int64_t expert = element - (row * experts);
    std::int64_t last = -1;
#pragma unroll 4
    for (std::int64_t slot = 0; slot < indices.columns; ++slot) {
      if (indices(row, slot) == expert) last = slot;
    }
    chosen[element] = last >= 0;
    dense[element] = last >= 0 ? probs(row, last) : Bits{0};
  }
}

template <class Index, class Bits>
__global__ void __launch_bounds__(kThreads) gather_kernel(Matrix<Index> indices, Matrix<Bits> dense,
                                                          std::int64_t elements, Bits* __restrict__ probs) {
  for (std::int64_t element = first_element(); element < elements; element += grid_threads()) {
    const std::int64_t row = element / indices.columns;
    probs[element] = gathered(indices, dense, row, element - (row * indices.columns));
  }
}

unsigned blocks_for(std::int64_t elements) {
  return static_cast<unsigned>(std::min((elements + kThreads - 1) / kThreads, kMaxBlocks));
}

}  // namespace

void launch_scatter(const Tensor& indices, const Tensor& probs, const Tensor& chosen, const Tensor& dense,
                    Stream stream) {
  const cuda::DeviceScope scope(indices.device);
  const std::int64_t elements = dense.shape[0] * dense.shape[1];
  with_types(indices.dtype, probs.dtype, [&]<class Index, class Bits>(Index, Bits) {
    scatter_kernel<Index, Bits><<<blocks_for(elements), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
        Matrix<Index>(indices), Matrix<Bits>(probs), elements, dense.shape[1], chosen.as<bool>(),
        dense.as<Bits>());
  });
  cuda::check(cudaGetLastError(), "launch the kernel of indices_to_multihot");
}

void launch_gather(const Tensor& indices, const Tensor& dense, const Tensor& probs, Stream stream) {
  const cuda::DeviceScope scope(indices.device);
  const std::int64_t elements = probs.shape[0] * probs.shape[1];
  with_types(indices.dtype, probs.dtype, [&]<class Index, class Bits>(Index, Bits) {
    gather_kernel<Index, Bits><<<blocks_for(elements), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
        Matrix<Index>(indices), Matrix<Bits>(dense), elements, probs.as<Bits>());
  });
  cuda::check(cudaGetLastError(), "launch the gradient kernel of indices_to_multihot");
}

}  // namespace tokenferry::multihot
