#include "backend/cuda/kernels.hpp"

// Earlier GPUs never launch these kernels, so they get empty ones.
#if __CUDA_ARCH__ >= 900
#include "algorithms/low_latency/combine.cuh"
#include "algorithms/low_latency/fall_back.cuh"
#include "algorithms/throughput/combine.hpp"
#endif

namespace tokenferry::low_latency {

using namespace protocol;

template <Half kHalf, bool kByExpert = false, bool kPartialSums = false, Offer kFirstWay = kPushes>
__global__ void __launch_bounds__(kLowLatencyThreads, 1) combine_kernel(const __grid_constant__ Call call) {
#if __CUDA_ARCH__ >= 900
  fetch_arguments(call);
  if (TF_RARELY(!(combine<kHalf, kByExpert, kPartialSums, kFirstWay>(call))))
    fall_back<Combine<Machine, kBf16>>(call);
#endif
}

template <bool kByExpert, bool kPartialSums>
const void* combine_entry(const LowLatencyKind& kind) {
  return reinterpret_cast<const void*>(
      kind.half == kSend                ? combine_kernel<kSend>
      : kind.half == kReceive           ? combine_kernel<kReceive, kByExpert, kPartialSums>
      : kind.first_way == kSendsPackets ? combine_kernel<kWhole, kByExpert, kPartialSums, kSendsPackets>
      : kind.first_way == kReachable    ? combine_kernel<kWhole, kByExpert, kPartialSums, kReachable>
                                        : combine_kernel<kWhole, kByExpert, kPartialSums, kPushes>);
}

}  // namespace tokenferry::low_latency

const void* tokenferry::cuda::low_latency_combine_entry(const protocol::LowLatencyKind& kind) {
  if (kind.by_expert)
    return kind.partial_sums ? low_latency::combine_entry<true, true>(kind)
                             : low_latency::combine_entry<true, false>(kind);
  return low_latency::combine_entry<false, false>(kind);
}
