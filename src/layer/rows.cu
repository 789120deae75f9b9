// Kernels that read a row once and write it once. Its threads keep it in registers while they find its scale.
#include "layer/matrix.cuh"

namespace tokenferry::layer {
namespace {

using Fp16 = cuda::Format<protocol::kFp16>;
using Fp32 = cuda::Format<protocol::kFp32>;

constexpr uint32_t kParts = 4;
constexpr uint32_t kMaxThreads = kMaxWidth / kParts / kChannels;

/// What one thread holds of a row.
struct Share {
  uint32_t columns[kParts];
  float values[kParts][kChannels];
};

/// A power of two of a block's threads, which have one row at a time.
class RowThreads {
 public:
  RowThreads(const Groups& groups, uint32_t width)
      : groups_(groups.merged()), size_(std::bit_ceil(ceil_div(width, kParts * kChannels))) {
    Checker("ExpertParallelMoE", kCpu).range("the width of a row", width, kChannels, kMaxWidth);
  }

  /// Blocks loop, so that unused rows and experts cost few of them.
  [[nodiscard]] Launch launch(int device, Stream stream) const {
    const uint32_t threads = std::max(size_, 128U);
    const int64_t blocks =
        std::min<int64_t>(ceil_div<int64_t>(groups_.rows, threads / size_), groups_.of_weights ? 256 : 16384);
    return {device, stream, dim3(blocks, groups_.count), threads};
  }

  /// All threads of a block call `work(row, real)` equally often.
  template <class Work>
  __device__ void for_rows(Work work) const {
    const Rows rows = groups_.of(blockIdx.y);
    const uint32_t at_once = blockDim.x / size_;
    const uint32_t own = threadIdx.x / size_;
    for (int64_t first = rows.begin + blockIdx.x * at_once; first < rows.end; first += gridDim.x * at_once)
      work(first + own, first + own < rows.end);
  }

  [[nodiscard]] __device__ uint32_t index() const { return threadIdx.x & (size_ - 1); }
  [[nodiscard]] __device__ uint32_t column(uint32_t part) const {
    return (part * size_ + index()) * kChannels;
  }

  /// In a fixed order, and with the same result in all threads of the row.
  template <class Operation>
  [[nodiscard]] __device__ float reduce(float value, Operation operation) const {
    for (uint32_t distance = 1; distance < 32 && distance < size_; distance *= 2)
      value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
    if (size_ <= 32) return value;
    __shared__ float of_warp[kMaxThreads / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    const float* first = of_warp + (threadIdx.x - index()) / 32;
    value = first[0];
    for (uint32_t warp = 1; warp < size_ / 32; ++warp) value = operation(value, first[warp]);
    return value;
  }

  template <class Format>
  __device__ void store(const Matrix<Format>& out, int64_t row, bool real, Share& share) const {
    if constexpr (Matrix<Format>::kScaled) {
      float peak = 0;
      for (const auto& part : share.values) {
        for (const float value : part) peak = fmaxf(peak, fabsf(value));
      }
      const GroupScale scale = scale_for(reduce(peak, [](float a, float b) { return fmaxf(a, b); }));
      for (auto& part : share.values) {
        for (float& value : part) value *= scale.multiplier;
      }
      if (real && index() == 0) out.scales[row] = __uint_as_float(scale.stored);
    }
    for (uint32_t part = 0; part < kParts; ++part) {
      if (real && share.columns[part] < out.width)
        *out.at(row, share.columns[part]) = narrow<Format, kChannels>(share.values[part]);
    }
  }

 private:
  Groups groups_;
  uint32_t size_;
};

template <class From, class To>
__global__ void __launch_bounds__(kMaxThreads)
    cast_rows_kernel(RowThreads threads, Matrix<From> source, Matrix<To> out) {
  threads.for_rows([&](int64_t row, bool real) {
    Share share;
    typename Matrix<From>::Loaded loaded[kParts];
    for (uint32_t part = 0; part < kParts; ++part) {
      share.columns[part] = threads.column(part);
      loaded[part] = source.load(real, row, share.columns[part]);
    }
    for (uint32_t part = 0; part < kParts; ++part) loaded[part].widen(share.values[part]);
    threads.store(out, row, real, share);
  });
}

__device__ float sigmoid(float value) { return __fdividef(1.0F, 1.0F + __expf(-value)); }

/// Some channels of both halves of a row. They are zero past the end of a half.
template <class Format>
struct GateAndUp {
  typename Matrix<Format>::Loaded gate;
  typename Matrix<Format>::Loaded up;

  __device__ static GateAndUp load(const Matrix<Format>& gate_up, bool real, int64_t row, uint32_t column) {
    const uint32_t half = gate_up.width / 2;
    return {gate_up.load(real && column < half, row, column), gate_up.load(real, row, half + column)};
  }
};

template <class Format, class To>
__global__ void __launch_bounds__(kMaxThreads)
    swiglu_kernel(RowThreads threads, Matrix<Format> gate_up, const float* weights, Matrix<To> out) {
  threads.for_rows([&](int64_t row, bool real) {
    Share share;
    GateAndUp<Format> loaded[kParts];
    for (uint32_t part = 0; part < kParts; ++part) {
      share.columns[part] = threads.column(part);
      loaded[part] = GateAndUp<Format>::load(gate_up, real, row, share.columns[part]);
    }
    const float weight = real ? weights[row] : 0;
    for (uint32_t part = 0; part < kParts; ++part) {
      float gate[kChannels];
      float up[kChannels];
      loaded[part].gate.widen(gate);
      loaded[part].up.widen(up);
      for (uint32_t i = 0; i < kChannels; ++i)
        share.values[part][i] = gate[i] * sigmoid(gate[i]) * up[i] * weight;
    }
    threads.store(out, row, real, share);
  });
}

template <class Format, class To>
__global__ void __launch_bounds__(kMaxThreads)
    swiglu_backward_kernel(RowThreads threads, Matrix<Format> gate_up, const float* weights,
                           Matrix<Format> grad, Matrix<To> grad_gate_up, float* grad_weights) {
  constexpr uint32_t kPairs = kParts / 2;
  threads.for_rows([&](int64_t row, bool real) {
    Share share;
    GateAndUp<Format> loaded[kPairs];
    typename Matrix<Format>::Loaded loaded_grads[kPairs];
    for (uint32_t pair = 0; pair < kPairs; ++pair) {
      const uint32_t column = threads.column(pair);
      share.columns[pair] = column < grad.width ? column : gate_up.width;
      share.columns[kPairs + pair] = grad.width + column;
      loaded[pair] = GateAndUp<Format>::load(gate_up, real, row, column);
      loaded_grads[pair] = grad.load(real, row, column);
    }
    const float weight = real ? weights[row] : 0;
    float product = 0;
    for (uint32_t pair = 0; pair < kPairs; ++pair) {
      float gate[kChannels];
      float up[kChannels];
      float grads[kChannels];
      loaded[pair].gate.widen(gate);
      loaded[pair].up.widen(up);
      loaded_grads[pair].widen(grads);
      for (uint32_t i = 0; i < kChannels; ++i) {
        const float opening = sigmoid(gate[i]);
        const float silu = gate[i] * opening;
        product += grads[i] * silu * up[i];
        share.values[pair][i] = grads[i] * weight * up[i] * (opening + silu * (1 - opening));
        share.values[kPairs + pair][i] = grads[i] * weight * silu;
      }
    }
    product = threads.reduce(product, [](float a, float b) { return a + b; });
    if (real && threads.index() == 0) grad_weights[row] = product;
    threads.store(grad_gate_up, row, real, share);
  });
}

/// Calls `work` with the formats of an activation's input and output.
template <class Work>
void with_formats(const Tensor& gate_up, const Tensor& out, Work work) {
  if (out.dtype == kFloat8E4M3)
    return with_format<Bf16>("gate_up", gate_up, [&](Bf16 format) { work(format, E4m3{}); });
  with_format<Bf16, Fp16, Fp32>("gate_up", gate_up, [&](auto format) { work(format, format); });
}

}  // namespace

void swiglu(const Tensor& gate_up, const Tensor& weights, const Tensor& ends, const Scaled& out,
            Stream stream) {
  const Groups groups(ends, gate_up);
  if (groups.empty()) return;
  Checker("ExpertParallelMoE", gate_up.device).tensor("weights", weights, {kFloat32}, {groups.rows});
  const RowThreads threads(groups, out.values.shape[1]);
  with_formats(gate_up, out.values, [&]<class Format, class To>(Format, To) {
    threads.launch(gate_up.device, stream)(swiglu_kernel<Format, To>, threads, Matrix<Format>({gate_up, {}}),
                                           weights.as<float>(), Matrix<To>(out));
  });
}

void swiglu_backward(const Tensor& gate_up, const Tensor& weights, const Tensor& ends, const Tensor& grad,
                     const Scaled& grad_gate_up, const Tensor& grad_weights, Stream stream) {
  const Groups groups(ends, gate_up);
  if (groups.empty()) return;
  Checker("ExpertParallelMoE", gate_up.device)
      .tensor("grad", grad, {gate_up.dtype}, {groups.rows, gate_up.shape[1] / 2});
  const RowThreads threads(groups, gate_up.shape[1]);
  with_formats(gate_up, grad_gate_up.values, [&]<class Format, class To>(Format, To) {
    threads.launch(gate_up.device, stream)(
        swiglu_backward_kernel<Format, To>, threads, Matrix<Format>({gate_up, {}}), weights.as<float>(),
        Matrix<Format>({grad, {}}), Matrix<To>(grad_gate_up), grad_weights.as<float>());
  });
}

void cast_rows(const Scaled& source, const Tensor& ends, const Scaled& out, Stream stream) {
  const Groups groups(ends, source.values);
  if (groups.empty()) return;
  const RowThreads threads(groups, source.values.shape[source.values.dims - 1]);
  const auto cast = [&]<class From, class To>(From, To) {
    threads.launch(source.values.device, stream)(cast_rows_kernel<From, To>, threads, Matrix<From>(source),
                                                 Matrix<To>(out));
  };
  if (out.values.dtype == kFloat8E4M3)
    return with_format<Bf16, E4m3>("source", source.values, [&](auto from) { cast(from, E4m3{}); });
  with_format<E4m3>("source", source.values, [&](E4m3 from) {
    with_format<Bf16, Fp16, Fp32>("out", out.values, [&](auto to) { cast(from, to); });
  });
}

}  // namespace tokenferry::layer
