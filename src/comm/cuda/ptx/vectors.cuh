// Predicated accesses, and hints to L2, from sm_90 on.
#pragma once

#include "comm/cuda/formats.cuh"
#include "comm/cuda/ptx/bulk.cuh"

namespace tokenferry::cuda::ptx {

// Written with `if`, each access would get a branch of its own, and its address be worked out only inside it.

/// What L2 should do with a line. A hint costs each access two slow instructions.
enum class Hint : std::uint8_t {
  kNone,
  kStreams,  // It will not be used again.
  kKeeps,    // Its reader will `discard_line`, so keeping it harms no later kernel.
};

template <Hint kHint>
__device__ __forceinline__ std::uint64_t policy_of() {
  std::uint64_t policy = 0;
  if (kHint == Hint::kKeeps) asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return kHint == Hint::kKeeps ? policy : cache_policy(kHint == Hint::kStreams);
}

/// Zero unless `wanted`.
template <Hint kHint = Hint::kNone>
__device__ __forceinline__ Words<4> load_if(bool wanted, const void* from) {
  Words<4> loaded{};
  if constexpr (kHint == Hint::kNone) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(loaded.word[0]), "+r"(loaded.word[1]), "+r"(loaded.word[2]), "+r"(loaded.word[3])
        : "l"(from), "r"(static_cast<std::uint32_t>(wanted)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
        "  @p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5; }"
        : "+r"(loaded.word[0]), "+r"(loaded.word[1]), "+r"(loaded.word[2]), "+r"(loaded.word[3])
        : "l"(from), "l"(policy_of<kHint>()), "r"(static_cast<std::uint32_t>(wanted)));
  }
  return loaded;
}

template <Hint kHint = Hint::kNone>
__device__ __forceinline__ void store_if(bool wanted, void* to, const Words<4>& vector) {
  if constexpr (kHint == Hint::kNone) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
        "r"(vector.word[0]), "r"(vector.word[1]), "r"(vector.word[2]), "r"(vector.word[3]),
        "r"(static_cast<std::uint32_t>(wanted)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %6, 0; @p st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, "
        "%5; }" ::"l"(to),
        "r"(vector.word[0]), "r"(vector.word[1]), "r"(vector.word[2]), "r"(vector.word[3]),
        "l"(policy_of<kHint>()), "r"(static_cast<std::uint32_t>(wanted)));
  }
}

/// Makes the compiler work a pointer or an integer out here, and not again at each use.
template <class T>
__device__ __forceinline__ T settled(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Plain loads, which the compiler may not put off until their first use.
__device__ __forceinline__ std::uint32_t load_now(const std::uint32_t* from) {
  std::uint32_t value = 0;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

__device__ __forceinline__ std::uint64_t load_now(const std::uint64_t* from) {
  std::uint64_t value = 0;
  asm volatile("ld.global.u64 %0, [%1];" : "=l"(value) : "l"(from));
  return value;
}

__device__ __forceinline__ std::uint32_t load_word_if(bool wanted, const void* from,
                                                      std::uint32_t otherwise = 0) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(static_cast<std::uint32_t>(wanted)));
  return otherwise;
}

/// Relaxed, among the threads of this device.
__device__ __forceinline__ std::uint32_t fetch_add_if(bool wanted, std::uint32_t* counter,
                                                      std::uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.relaxed.gpu.global.add.u32 %0, [%1], %0; }"
               : "+r"(value)
               : "l"(counter), "r"(static_cast<std::uint32_t>(wanted)));
  return value;
}

// These two are relaxed, among all ranks.
__device__ __forceinline__ void store_flag_if(bool wanted, std::uint64_t* flag, std::uint64_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.sys.global.u64 [%0], %1; }" ::"l"(flag),
               "l"(value), "r"(static_cast<std::uint32_t>(wanted)));
}

__device__ __forceinline__ std::uint64_t load_flag(const std::uint64_t* flag) {
  std::uint64_t value = 0;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag));
  return value;
}

__device__ __forceinline__ void store_word_if(bool wanted, void* to, std::uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to), "r"(word),
               "r"(static_cast<std::uint32_t>(wanted)));
}

/// Drops 128 bytes from L2 without writing them back.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ __forceinline__ void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

__device__ __forceinline__ void prefetch_bytes(const void* first, int bytes, bool streams) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(first), "r"(bytes),
               "l"(cache_policy(streams)));
}

}  // namespace tokenferry::cuda::ptx
