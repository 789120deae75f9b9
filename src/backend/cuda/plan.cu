#include "backend/cuda/kernels.hpp"
#include "backend/cuda/machine.cuh"
#include "kernels/plan/plan.hpp"
#include "kernels/plan/routing_counts.hpp"

namespace tokenferry::cuda {

__global__ void __launch_bounds__(kBlockThreads, 1)
    barrier_kernel(const __grid_constant__ protocol::Call call) {
  Machine machine(0, 1);
  protocol::Exchange ex(machine, call);
  protocol::run_barrier(ex);
}

__global__ void __launch_bounds__(kBlockThreads, 1) plan_kernel(const __grid_constant__ protocol::Call call) {
  Machine machine(static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  protocol::Exchange ex(machine, call);
  protocol::run_plan(ex);
}

/// Adds to counters that start at zero.
__global__ void routing_counts_kernel(const __grid_constant__ protocol::RoutingCounts counting) {
  auto* counts = reinterpret_cast<int*>(Machine::scratch());
  const int counters = counting.experts + counting.ranks;
  for (int index = Machine::thread(); index < counters; index += Machine::threads()) counts[index] = 0;
  __syncthreads();
  for (unsigned token = blockIdx.x * blockDim.x + threadIdx.x; token < counting.tokens;
       token += gridDim.x * blockDim.x) {
    counting.visit(static_cast<int>(token), [counts](int index) { atomicAdd(counts + index, 1); });
  }
  __syncthreads();
  for (int index = Machine::thread(); index < counters; index += Machine::threads()) {
    if (counts[index] != 0) atomicAdd(counting.counter(index), counts[index]);
  }
}

const void* barrier_entry() { return reinterpret_cast<const void*>(barrier_kernel); }
const void* plan_entry() { return reinterpret_cast<const void*>(plan_kernel); }
const void* routing_counts_entry() { return reinterpret_cast<const void*>(routing_counts_kernel); }

}  // namespace tokenferry::cuda
