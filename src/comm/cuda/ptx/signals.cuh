// Every signal between ranks goes through these few instructions. One GPU hides missing fences, so the
// argument is written out here, in the terms of the PTX memory model.
//
// A row reaches its reader along this chain, each link of which is an ordering that the model guarantees:
//  1. A warp writes it, with ordinary stores or with a bulk copy. For a bulk copy, the issuing thread waits
//     for its completion and fences the asynchronous proxy (`drain`).
//  2. A warp or block barrier orders those writes before one thread's `add` on an arrival counter, which
//     acquires and releases. In the low-latency algorithm each block has a flag of its own instead.
//  3. The last arrival thereby acquires all the others' writes. It runs `release_fence` and then a relaxed
//     store to the reader's flag. That pair is a release at system scope, and releases are cumulative: they
//     cover what the thread has acquired.
//  4. The reader sees the flag with an acquiring load, and a barrier passes that on to its other threads.
//  5. Before a bulk copy reads the row, the reader fences the asynchronous proxy (`adopt_acquired`).
// Reads of a peer's memory are ordered before its reuse by the same chain, and so is what earlier kernels did
// with a tensor before a peer's use of it.
//
// A packet needs no chain: a 128-bit relaxed access is single-copy atomic, so the words beside a tag are
// those that were stored with it. Between GPUs that holds only with native peer atomics, which the backend
// asks for.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "comm/packets.hpp"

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

/// With an earlier relaxed load that saw a signal, this acquires. From sm_90 on.
__device__ __forceinline__ void fence_acquire_sys() { asm volatile("fence.acquire.sys;" ::: "memory"); }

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

/// As `__syncthreads_or`, for `threads` of the block's, which are whole warps.
template <int kBarrier = 1>
__device__ __forceinline__ bool sync_some_threads(std::uint32_t threads, bool value = false) {
  std::uint32_t any = value ? 1 : 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %2, %1, p; selp.u32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(threads), "n"(kBarrier)
      : "memory");
  return any != 0;
}

/// Keeps the load of a value from being dropped. A sleep in its place would cost the whole kernel its uniform
/// registers.
__device__ __forceinline__ void keep_alive(std::uint32_t value) {
  constexpr std::uint32_t kUnlikely = 0x7F3A51C9;
  if (value == kUnlikely) asm volatile("pmevent 0;");
}

/// Lets the next grid be set up once all blocks have called this. Its own wait still covers this whole grid.
__device__ __forceinline__ void launch_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// CCCL's 128-bit atomics need sm_90, and go through generic addresses.
__device__ __forceinline__ void store_packet(protocol::Packet* to, const protocol::Packet& packet) {
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 whole; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; "
      "mov.b128 whole, {low, high}; st.relaxed.sys.global.b128 [%0], whole; }" ::"l"(to),
      "r"(packet.word[0]), "r"(packet.word[1]), "r"(packet.word[2]), "r"(packet.tag));
}

__device__ __forceinline__ protocol::Packet load_packet(const protocol::Packet* from) {
  protocol::Packet packet;
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 whole; ld.relaxed.sys.global.b128 whole, [%4]; "
      "mov.b128 {low, high}, whole; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "=r"(packet.word[0]), "=r"(packet.word[1]), "=r"(packet.word[2]), "=r"(packet.tag)
      : "l"(from));
  return packet;
}

}  // namespace tokenferry::cuda::ptx
