// A GPU as a protocol Machine. backend/cpu/machine.hpp documents the interface.
#pragma once

#include "comm/cuda/movers.cuh"
#include "comm/cuda/ptx/signals.cuh"

namespace tokenferry::cuda {

class Machine : public Movers {
 public:
  static constexpr int kLanes = 32;
  static constexpr int kSpins = 64;

  /// The rank's blocks may be part of a larger grid.
  __device__ Machine(int block, int blocks) : block_(block), blocks_(blocks) {}
  __device__ static Machine of_grid() { return {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)}; }

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kLanes); }
  __device__ static int warps() { return static_cast<int>(blockDim.x / kLanes); }
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
  [[nodiscard]] __device__ int block() const { return block_; }
  [[nodiscard]] __device__ int blocks() const { return blocks_; }

  __device__ static int per_warp(int amount) {
    return warps() == kMaxWarps ? amount / kMaxWarps : amount / warps();
  }
  template <class Arguments>
  __device__ static void await_earlier_work(const Arguments& call) {
    // Each warp first pulls a line of the arguments into the cache.
    constexpr int kLineWords = 16;
    const auto* words = reinterpret_cast<const int*>(&call);
    int seen = 0;
    for (int first = 0; first < sizeof(call) / 4; first += kMaxWarps * kLineWords) {
      if (first + warp() * kLineWords < sizeof(call) / 4) seen ^= words[first + warp() * kLineWords];
    }
    ptx::keep_alive(seen);
    ptx::await_earlier_grids();
  }
  __device__ static void let_next_start() { ptx::launch_dependent_grids(); }

  __device__ static std::byte* scratch() {
    extern __shared__ __align__(128) std::byte dynamic_shared[];
    return dynamic_shared;
  }
  __device__ static int scratch_bytes() {
    return static_cast<int>(::cuda::ptx::get_sreg_dynamic_smem_size());
  }

  __device__ static void sync_warp() { __syncwarp(); }
  __device__ static void sync_block() { __syncthreads(); }
  __device__ static bool any_in_warp(bool value) {
    __syncwarp();
    return __any_sync(kAllLanes, value) != 0;
  }
  __device__ static bool any_in_block(bool value) { return __syncthreads_or(value) != 0; }
  __device__ static std::uint32_t ballot(bool value) { return __ballot_sync(kAllLanes, value); }
  // A vote per bit is several times quicker than the match instruction on distinct keys.
  __device__ static std::uint32_t match(int key, int limit) {
    std::uint32_t same = kAllLanes;
#pragma unroll 2
    for (int bit = 1; bit < limit; bit *= 2)
      same &= ballot((key & bit) != 0) ^ ((key & bit) != 0 ? 0 : kAllLanes);
    return same;
  }
  __device__ static int lowest_bit(std::uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }
  __device__ static int log2(int value) { return 31 - __clz(value); }
  __device__ static std::uint32_t broadcast(std::uint32_t value, int from) {
    return __shfl_sync(kAllLanes, value, from);
  }
  __device__ static std::uint32_t bitwise_or(std::uint32_t value) {
    return __reduce_or_sync(kAllLanes, value);
  }
  __device__ static int maximum(int value) { return __reduce_max_sync(kAllLanes, value); }
  __device__ static int sum_of_lanes(int value) { return __reduce_add_sync(kAllLanes, value); }
  __device__ static int count_bits(std::uint32_t bits) { return __popc(bits); }

  __device__ static std::int64_t running_sum(std::int64_t value, std::int64_t& end) {
    // The usual values need only half the shuffles.
    if (!__any_sync(kAllLanes, value >> 26 != 0)) return running_sum_as<int>(static_cast<int>(value), end);
    return running_sum_as(value, end);
  }

  /// Returns `end` plus the values of the lower lanes, and adds those of all lanes to `end`.
  template <class Sum, class Total>
  __device__ static Total running_sum_as(Sum value, Total& end) {
    Sum sum = value;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Sum lower = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane() >= distance) sum += lower;
    }
    const Total start = end + sum - value;
    end += __shfl_sync(kAllLanes, sum, kLanes - 1);
    return start;
  }

  __device__ static int append(bool take, int& size) {
    const std::uint32_t takers = ballot(take);
    const int position = size + __popc(takers & ((1U << lane()) - 1));
    size += __popc(takers);
    return position;
  }

  __device__ static void release_fence() { ptx::fence_release_sys(); }
  __device__ static void release_fence_within_rank() {
    ::cuda::ptx::fence(::cuda::ptx::sem_acq_rel, ::cuda::ptx::scope_gpu);
  }
  template <class T>
  __device__ static void store_flag(T* flag, T value) {
    __nv_atomic_store_n(flag, value, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_SYSTEM);
  }
  __device__ static void store_packet(protocol::Packet* to, const protocol::Packet& packet) {
    ptx::store_packet(to, packet);
  }
  template <class T>
  __device__ static T load_acquire(const T* flag) {
    return __nv_atomic_load_n(const_cast<T*>(flag), __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_SYSTEM);
  }
  template <class T>
  __device__ static T load_relaxed(const T* flag) {
    return *static_cast<const volatile T*>(flag);
  }

  __device__ static std::uint32_t add(std::uint32_t* counter, std::uint32_t value) {
    return __nv_atomic_fetch_add(counter, value, __NV_ATOMIC_ACQ_REL, __NV_THREAD_SCOPE_DEVICE);
  }
  __device__ static std::uint32_t add_relaxed(std::uint32_t* counter, std::uint32_t value) {
    return atomicAdd(counter, value);
  }
  __device__ static std::uint32_t exchange(std::uint32_t* word, std::uint32_t value) {
    return atomicExch(word, value);
  }
  __device__ static void raise_to(std::uint64_t* word, std::uint64_t value) {
    atomicMax(reinterpret_cast<unsigned long long*>(word), value);
  }
  __device__ static void accumulate(std::int64_t* total, std::int64_t value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
  }

  __device__ static void accumulate(std::uint32_t* total, std::uint32_t value) { atomicAdd(total, value); }
  __device__ static void add_in_block(std::uint32_t* counter, std::uint32_t value) {
    atomicAdd_block(counter, value);
  }

  __device__ static int draw_ticket(std::uint32_t* roll, int tickets) {
    return static_cast<int>(broadcast(lane() == 0 ? atomicInc(roll, tickets - 1) : 0, 0));
  }

  __device__ static std::uint32_t doorbell(protocol::Control* /*own*/) { return 0; }
  __device__ static void ring(protocol::Control* /*peer*/) {}
  __device__ static void pause(protocol::Control* /*own*/, std::uint32_t /*bell*/,
                               std::uint64_t /*waited_ns*/) {
    __nanosleep(200);
  }
  __device__ static void wake(int /*descriptor*/) {}
  __device__ static bool interrupted(const protocol::HostLink* host) {
    return load_acquire(&host->interrupt) != 0;
  }
  __device__ static std::uint64_t now_ns() { return ::cuda::ptx::get_sreg_globaltimer(); }
  __device__ static bool keeps_time() { return blockIdx.x == 0; }
  __device__ static std::int64_t cycles() { return clock64(); }

 private:
  int block_;
  int blocks_;
};

}  // namespace tokenferry::cuda
