#include "backend/cuda/kernels.hpp"
#include "backend/cuda/machine.cuh"
#include "kernels/dispatch/dispatch.hpp"

namespace tokenferry::cuda {

template <bool kCasts>
__global__ void __launch_bounds__(kBlockThreads, 1)
    dispatch_kernel(const __grid_constant__ protocol::Call call) {
  Machine machine(static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  protocol::Exchange ex(machine, call);
  protocol::Dispatch<Machine, kCasts>(ex).run();
}

const void* dispatch_entry(bool casts) {
  return reinterpret_cast<const void*>(casts ? dispatch_kernel<true> : dispatch_kernel<false>);
}

}  // namespace tokenferry::cuda
