// The roles of a block's warps, and the end of a call.
//
// These kernels run most instructions once, so their time is the length of one warp's path: about 8 cycles an
// instruction, and 55 for a branch that is taken. That is why different jobs go to different warps, idle
// warps skip ahead in one branch, small stores are predicated, and loops stay rolled unless they batch loads.
#pragma once

#include "comm/cuda/machine.cuh"
#include "comm/cuda/ptx/vectors.cuh"
#include "comm/handshake.hpp"

namespace tokenferry::low_latency {

using namespace protocol;
using cuda::kAllLanes;
namespace ptx = cuda::ptx;
using ptx::Hint;
using Vector = cuda::Words<4>;

struct Machine : cuda::Machine {
  using cuda::Machine::Machine;
  /// Waiting for all arguments first would cost these kernels more than it saves; see `fetch_arguments`.
  TF_DEVICE static void await_earlier_work(const Call& /*call*/) { ptx::await_earlier_grids(); }
};

/// The last warp of a block deals with headers and fences, so that the others need not wait for them.
inline constexpr uint32_t kWarps = kLowLatencyThreads / 32;
inline constexpr uint32_t kSignalWarp = kWarps - 1;
inline constexpr uint32_t kWorkers = 32 * kSignalWarp;

TF_DEVICE uint32_t thread() { return threadIdx.x; }
TF_DEVICE uint32_t lane() { return threadIdx.x % 32; }
TF_DEVICE uint32_t warp() { return threadIdx.x / 32; }
TF_DEVICE uint32_t block() { return blockIdx.x; }
TF_DEVICE uint32_t blocks() { return gridDim.x; }

// Rows go to the first warps of every block, and choices to the last, so a small call does both at once. The
// signal warp is the last of the planners.
TF_DEVICE uint32_t row_warp() { return warp() * blocks() + block(); }
TF_DEVICE uint32_t planner() { return ((thread() + 32) ^ (kLowLatencyThreads - 32)) % kLowLatencyThreads; }

/// The constant cache fetches one line of arguments after the other, and in a long graph each comes from
/// memory. So a warp brings all of them to L2 at once.
TF_DEVICE void fetch_arguments(const Call& call) {
  constexpr uint32_t kLineBytes = 64;
  const uint32_t line = thread() - kLowLatencyThreads / 2;
  if (line < sizeof(Call) / kLineBytes)
    ptx::prefetch_line(ptx::settled(reinterpret_cast<const std::byte*>(&call) + line * kLineBytes));
}

template <class T>
TF_DEVICE T* in_shared(uint32_t offset) {
  return reinterpret_cast<T*>(Machine::scratch() + offset);
}
/// Each rank's base, or null if it is masked. The throughput algorithm keeps them in the same place.
TF_DEVICE std::byte** links() { return in_shared<std::byte*>(0); }
TF_DEVICE BlockState& state() { return *in_shared<BlockState>(BlockState::kOffset); }
template <class T>
TF_DEVICE T* after_state() {
  return in_shared<T>(BlockState::kOffset + sizeof(BlockState));
}

template <class T>
TF_DEVICE T* advanced(T* first, uint32_t steps, uint32_t step_bytes) {
  return (T*)((const std::byte*)first + uint64_t{steps} * step_bytes);
}

TF_DEVICE std::byte* record_of(const Call& call, std::byte* mailbox, uint32_t token) {
  return advanced(mailbox, token, static_cast<uint32_t>(call.in_mailbox.record_bytes));
}

TF_DEVICE bool has_bit(uint32_t bits, uint32_t index) { return (bits >> index & 1U) != 0; }
TF_DEVICE uint32_t first_lane_of(uint32_t lanes) { return __ffs(static_cast<int>(lanes)) - 1; }

template <class T>
TF_DEVICE T* from_lane(T* pointer, uint32_t from) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointer), from));
}

/// A warp calls `work(index, real)` in all lanes, for the indices below `size`, and at least once.
template <class Work>
TF_DEVICE void for_lanes(uint32_t size, Work work) {
  uint32_t first = 0;
  TF_ROLLED
  do {
    work(first + lane(), first + lane() < size);
  } while ((first += 32) < size);
}

/// A warp counts the first `size` of some ascending values that are at most `limit`.
template <class ValueAt>
TF_DEVICE uint32_t count_up_to(uint32_t limit, uint32_t size, ValueAt value_at) {
  uint32_t count = 0;
  for_lanes(size, [&](uint32_t index, bool real) {
    count += __popc(__ballot_sync(kAllLanes, real && value_at(index) <= limit));
  });
  return count;
}

/// Where each lane has a column of a token, calls `work(distance, value)` with the value of each other lane
/// of the token. The two lanes' numbers differ by XOR with `distance`.
template <class Work>
TF_DEVICE void for_other_columns(const LowLatency& args, uint32_t value, Work work) {
  for (uint32_t distance = 1; distance < 8; ++distance)
    work(distance, __shfl_xor_sync(kAllLanes, value, distance));
  TF_ROLLED
  for (uint32_t distance = 8; TF_RARELY(distance >> args.column_shift == 0); ++distance)
    work(distance, __shfl_xor_sync(kAllLanes, value, distance));
}

/// The last block to be counted out advances the epoch. Blocks are counted as soon as they will neither fall
/// back nor write rows to a peer, so that the answer is there by the time that they end.
class Exit {
 public:
  TF_DEVICE explicit Exit(const Call& call) : call_(call) {}

  TF_DEVICE void count(bool failed = false) {
    earlier_ = ptx::fetch_add_if(thread() == kCounter, counters() + kExits, failed ? 1 + kOneFailure : 1);
  }

  /// All threads end here, after `count`.
  TF_DEVICE void finish(uint64_t epoch, bool failed) const {
    if (thread() == kCounter && earlier_ % kOneFailure + 1 == blocks()) {
      counters()[kExits] = 0;
      advance_epoch<Machine>(call_, epoch);
      if (TF_RARELY(failed |= earlier_ >= kOneFailure)) clear_counters(call_);
    }
    if (TF_RARELY(__syncthreads_or(failed) != 0)) abandon(call_);
  }

 private:
  static constexpr uint32_t kCounter = 32 * kSignalWarp;

  [[nodiscard]] TF_DEVICE uint32_t* counters() const { return control_of(call_.low_latency.base)->counters; }

  /// At a deadline, other blocks may have fallen back and left their counts behind.
  TF_DEVICE_COLD static void clear_counters(const Call& call) {
    for (uint32_t& counter : control_of(call.base)->counters) counter = 0;
    control_of(call.base)->bad_choice = 0;
  }

  /// Each block that has failed fills all outputs, once the others have noticed and stopped writing. Whatever
  /// the timing, an element ends up right or poisoned.
  TF_DEVICE_COLD static void abandon(const Call& call) {
    for (const uint64_t start = Machine::now_ns(); Machine::now_ns() - start < 2 * kPatienceNs;)
      Machine::pause(nullptr, 0, 0);
    poison_outputs<Machine>(call, thread(), kLowLatencyThreads);
  }

  const Call& call_;
  uint32_t earlier_ = 0;
};

}  // namespace tokenferry::low_latency
