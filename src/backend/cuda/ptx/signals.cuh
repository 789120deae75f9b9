// Every signal between ranks goes through these few instructions. One GPU hides missing fences, so the
// argument is written out here, in the terms of the PTX memory model.
//
// A row reaches its reader along this chain, each link of which is an ordering that the model guarantees:
//  1. A warp writes it, with ordinary stores or with a bulk copy. For a bulk copy, the issuing thread waits
//     for its completion and fences the asynchronous proxy (`drain`).
//  2. A warp or block barrier orders those writes before one thread's `add_acq_rel_gpu` on an arrival
//  counter.
//  3. The last arrival thereby acquires all the others' writes. It runs `fence_acq_rel_sys` and then
//     `store_relaxed_sys` on the reader's flag. That pair is a release at system scope, and releases are
//     cumulative: they cover what the thread has acquired.
//  4. The reader sees the flag with `load_acquire_sys`, and a barrier passes that on to its other threads.
//  5. Before a bulk copy reads the row, the reader fences the asynchronous proxy (`adopt_acquired`).
// Reads of a peer's memory are ordered before its reuse by the same chain.
#pragma once

#include <cstdint>

namespace tokenferry::cuda::ptx {

__device__ __forceinline__ void fence_acq_rel_sys() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
__device__ __forceinline__ void fence_acq_rel_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ __forceinline__ void fence_async_proxy_global() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

__device__ __forceinline__ void fence_async_proxy_shared() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// Waits until the grids before this one in the stream have finished and their writes are visible.
__device__ __forceinline__ void await_earlier_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next grid be set up once all blocks have called this. Its own wait still covers this whole grid.
__device__ __forceinline__ void launch_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void store_relaxed_sys(std::uint64_t* flag, std::uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed_sys(std::uint32_t* flag, std::uint32_t value) {
  asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ __forceinline__ std::uint64_t load_acquire_sys(const std::uint64_t* flag) {
  std::uint64_t value = 0;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

__device__ __forceinline__ std::uint32_t load_acquire_sys(const std::uint32_t* flag) {
  std::uint32_t value = 0;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ __forceinline__ std::uint32_t add_acq_rel_gpu(std::uint32_t* counter, std::uint32_t value) {
  std::uint32_t before = 0;
  asm volatile("atom.add.acq_rel.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(value) : "memory");
  return before;
}

__device__ __forceinline__ std::uint64_t global_timer_ns() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace tokenferry::cuda::ptx
