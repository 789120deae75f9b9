// Every signal between ranks goes through these few instructions. One GPU hides missing fences, so the
// argument is written out here, in the terms of the PTX memory model.
//
// A row reaches its reader along this chain, each link of which is an ordering that the model guarantees:
//  1. A warp writes it, with ordinary stores or with a bulk copy. For a bulk copy, the issuing thread waits
//     for its completion and fences the asynchronous proxy (`drain`).
//  2. A warp or block barrier orders those writes before one thread's `add` on an arrival counter, which
//     acquires and releases. On the decode path each block has a flag of its own instead.
//  3. The last arrival thereby acquires all the others' writes. It runs `release_fence` and then a relaxed
//     store to the reader's flag. That pair is a release at system scope, and releases are cumulative: they
//     cover what the thread has acquired.
//  4. The reader sees the flag with an acquiring load, and a barrier passes that on to its other threads.
//  5. Before a bulk copy reads the row, the reader fences the asynchronous proxy (`adopt_acquired`).
// On the general path, reads of a peer's memory are ordered before its reuse by the same chain.
//
// A unit needs no chain: a 128-bit relaxed access is single-copy atomic, so the words beside a tag are those
// that were stored with it. The decode path tells a peer that it may reuse memory only after every load from
// it has returned and been used, which no later store can change. Its header speaks only for what earlier
// kernels wrote, and those have completed, so it needs no fence either; one would cost 1.5 microseconds.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "wire/inbox.hpp"

namespace tokenferry::cuda::ptx {

namespace cccl = ::cuda::ptx;

/// Unlike an acquire-release fence, this leaves the SM's cache alone. CCCL lacks it in CUDA 12.8.
__device__ __forceinline__ void fence_release_sys() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sys;" ::: "memory");
#else
  cccl::fence(cccl::sem_acq_rel, cccl::scope_sys);
#endif
}

__device__ __forceinline__ void fence_async_proxy_global() {
#if __CUDA_ARCH__ >= 900
  cccl::fence_proxy_async(cccl::space_global);
#endif
}

__device__ __forceinline__ void fence_async_proxy_shared() {
#if __CUDA_ARCH__ >= 900
  cccl::fence_proxy_async(cccl::space_shared);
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
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// CCCL's 128-bit atomics need sm_90, and go through generic addresses.
__device__ __forceinline__ void store_unit(protocol::Unit* to, const protocol::Unit& unit) {
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 whole; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; "
      "mov.b128 whole, {low, high}; st.relaxed.sys.global.b128 [%0], whole; }" ::"l"(to),
      "r"(unit.word[0]), "r"(unit.word[1]), "r"(unit.word[2]), "r"(unit.tag));
}

#define TF_LOAD_UNIT(order, ...)                                                               \
  asm volatile("{ .reg .b64 low, high; .reg .b128 whole; ld." order                            \
               ".sys.global.b128 whole, [%4]; "                                                \
               "mov.b128 {low, high}, whole; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }" \
               : "=r"(unit.word[0]), "=r"(unit.word[1]), "=r"(unit.word[2]), "=r"(unit.tag)    \
               : "l"(from)__VA_ARGS__)

template <bool kAcquires>
__device__ __forceinline__ protocol::Unit load_unit(const protocol::Unit* from) {
  protocol::Unit unit;
  if constexpr (kAcquires) {
    TF_LOAD_UNIT("acquire", : "memory");
  } else {
    TF_LOAD_UNIT("relaxed");
  }
  return unit;
}

#undef TF_LOAD_UNIT

}  // namespace tokenferry::cuda::ptx
