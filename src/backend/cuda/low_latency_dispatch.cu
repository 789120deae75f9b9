#include "backend/cuda/kernels.hpp"

// Earlier GPUs never launch these kernels, so they get empty ones.
#if __CUDA_ARCH__ >= 900
#include "algorithms/low_latency/dispatch.cuh"
#include "algorithms/low_latency/fall_back.cuh"
#include "algorithms/throughput/dispatch.hpp"
#endif

namespace tokenferry::low_latency {

using namespace protocol;

template <Encoding kEncoding, Half kHalf, bool kByExpert = false>
__global__ void __launch_bounds__(kLowLatencyThreads, 1) dispatch_kernel(const __grid_constant__ Call call) {
#if __CUDA_ARCH__ >= 900
  fetch_arguments(call);
  if (TF_RARELY(call.low_latency.follows_balancing != 0) && is_void_cold(call)) return;
  if (TF_RARELY(!(dispatch<kEncoding, kHalf, kByExpert>(call))))
    fall_back<Dispatch<Machine, kEncoding>>(call);
#endif
}

template <Encoding kEncoding>
const void* dispatch_entry(const LowLatencyKind& kind) {
  return reinterpret_cast<const void*>(kind.half == kSend      ? dispatch_kernel<kEncoding, kSend>
                                       : kind.half == kReceive ? dispatch_kernel<kEncoding, kReceive>
                                       : kind.by_expert        ? dispatch_kernel<kEncoding, kWhole, true>
                                                               : dispatch_kernel<kEncoding, kWhole>);
}

}  // namespace tokenferry::low_latency

const void* tokenferry::cuda::low_latency_dispatch_entry(const protocol::LowLatencyKind& kind) {
  using enum protocol::Encoding;
  if (kind.encoding == kMicroscaled) return low_latency::dispatch_entry<kMicroscaled>(kind);
  return kind.encoding == kE4m3 ? low_latency::dispatch_entry<kE4m3>(kind)
                                : low_latency::dispatch_entry<kVerbatim>(kind);
}
