// A grouped product for decode, where reading the weights takes longest. PyTorch's has tiles of 128 rows and
// more, starts a second kernel to describe them, and takes no block scales on Hopper.
//
// A block streams 128 channels of one expert through shared memory, beside up to 64 of its rows. Channels
// take the tensor cores' long side, so few rows waste little. With BF16 rows, a sum takes 16 terms at a time
// in their order, as PyTorch's does, so that its bits do not depend on which of the two a batch gets.
#include "comm/cuda/machine.cuh"
#include "comm/cuda/ptx/matrices.cuh"
#include "layer/matrix.cuh"

namespace tokenferry::layer {
namespace {

namespace ptx = cuda::ptx;

constexpr uint32_t kTileChannels = 128;
constexpr uint32_t kThreads = kTileChannels;
constexpr uint32_t kLaneChannels = 4;
constexpr uint32_t kTileRows = 64;
constexpr uint32_t kStepRows = 16;
constexpr int kSharedBytes = 96 << 10;  // Every GPU gives a block this much, and Hopper two blocks.

/// A lane's channels of two of eight rows.
using Sums = float[kLaneChannels][2];

template <class RowFormat, class WeightFormat>
class Tile {
 public:
  __device__ Tile(const Matrix<RowFormat>& x, const Matrix<WeightFormat>& weight, int64_t first_row,
                  uint32_t rows, int64_t first_channel, uint32_t channels)
      : x_(x),
        weight_(weight),
        first_row_(first_row),
        first_channel_(first_channel),
        rows_(rows),
        channels_(channels) {}

  __device__ void multiply() {
    for (uint32_t step = 0; step < kStages - 1; ++step) load(step);
    for (uint32_t step = 0; step * kDepth < x_.width; ++step) {
      float scales[kLaneChannels];
      for (uint32_t i = 0; i < kLaneChannels; ++i)
        scales[i] = weight_.scale_at(first_channel_ + (has_channels() ? channel() + i : 0), step * kDepth);
      ptx::await_copies<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1);
      add(stage(step), scales);
    }
  }

  __device__ void store(const Matrix<Bf16>& out, uint32_t first_column) const {
    for (uint32_t i = 0; i < kTileRows / 4; ++i) {
      const uint32_t row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (row >= rows_ || !has_channels()) continue;
      const float scale = x_.scale_at(first_row_ + row, 0);
      float values[kLaneChannels];
      for (uint32_t j = 0; j < kLaneChannels; ++j) values[j] = sums_[i / 2][j][i % 2] * scale;
      *reinterpret_cast<Words<2>*>(out.at(first_row_ + row, first_column + channel())) =
          narrow<Bf16, kLaneChannels>(values);
    }
  }

 private:
  /// E4M3 is exact in either, and the hardware widens it to FP16.
  static constexpr bool kInBf16 = std::is_same_v<RowFormat, Bf16>;
  /// The values in a vector of weights, and the vectors that hold as many of a row.
  static constexpr uint32_t kValues = 4 * WeightFormat::kPerWord;
  static constexpr uint32_t kRatio = WeightFormat::kPerWord / RowFormat::kPerWord;
  /// The values of a step. No more than share a scale.
  static constexpr uint32_t kDepth = 8 * kValues;

  /// Vectors are shuffled within a line, so that the lanes that read together use all banks.
  struct Stage {
    Words<4> weights[kTileChannels][8];
    Words<4> rows[kTileRows][8 * kRatio];

    __device__ static uint32_t shuffle(uint32_t line) { return line % 4 * 2 + line / 4 % 2; }
    __device__ Words<4>& weight(uint32_t channel, uint32_t vector) {
      return weights[channel][vector ^ shuffle(channel / kLaneChannels)];
    }
    __device__ Words<4>& row(uint32_t index, uint32_t vector) { return rows[index][vector ^ shuffle(index)]; }
  };
  static constexpr uint32_t kStages = kSharedBytes / sizeof(Stage);

  __device__ static Stage& stage(uint32_t step) {
    return reinterpret_cast<Stage*>(ptx::shared_vectors())[step % kStages];
  }
  /// The first of this lane's.
  __device__ static uint32_t channel() { return threadIdx.x / 4 * kLaneChannels; }
  [[nodiscard]] __device__ bool has_channels() const { return channel() < channels_; }

  /// Rows that the tile lacks keep whatever was there, which reaches no other row's sums.
  __device__ void load(uint32_t step) const {
    if (step * kDepth < x_.width) {
      Stage& to = stage(step);
      uint32_t column = step * kDepth + threadIdx.x % 8 * kValues;
      for (uint32_t i = 0; i < 8; ++i) {
        const uint32_t index = i * kThreads / 8 + threadIdx.x / 8;
        ptx::copy_to_shared(&to.weight(index, threadIdx.x % 8), weight_.at(first_channel_ + index, column),
                            index < channels_ && column < x_.width);
      }
      const uint32_t vector = threadIdx.x % (8 * kRatio);
      column = step * kDepth + vector * kValues / kRatio;
      for (uint32_t row = threadIdx.x / (8 * kRatio); row < rows_; row += kThreads / (8 * kRatio))
        ptx::copy_to_shared(&to.row(row, vector), x_.at(first_row_ + row, column), column < x_.width);
    }
    ptx::commit_copies();
  }

  /// This lane's four of 16 values, as the tensor cores take them. `vector(index)` is one of their line.
  template <class Format, class Vector>
  __device__ static Words<2> operand(uint32_t first, float scale, Vector vector) {
    const uint32_t word = (first + threadIdx.x % 4 * 4) / Format::kPerWord;
    const uint32_t* words = vector(word / 4)->word + word % 4;
    if constexpr (std::is_same_v<Format, Bf16>) {
      return *reinterpret_cast<const Words<2>*>(words);
    } else if constexpr (kInBf16) {
      float values[4];
      E4m3::widen(*words, values);
      for (float& value : values) value *= scale;
      return narrow<Bf16, 4>(values);
    } else {
      return {{protocol::same_bits<uint32_t>(E4m3::to_halves(*words)),
               protocol::same_bits<uint32_t>(E4m3::to_halves(*words >> 16U))}};
    }
  }

  __device__ void add(Stage& from, const float* scales) {
    Words<2> weights[kDepth / 16][kLaneChannels];
#pragma unroll
    for (uint32_t part = 0; part < kDepth / 16; ++part) {
      for (uint32_t i = 0; i < kLaneChannels; ++i)
        weights[part][i] = operand<WeightFormat>(
            16 * part, scales[i], [&](uint32_t vector) { return &from.weight(channel() + i, vector); });
    }
#pragma unroll
    for (uint32_t first = 0; first < kTileRows; first += kStepRows) {
      if (first >= rows_) break;
      // FP16 has no room for scales, so they go to the sums of a step.
      Sums unscaled[2] = {};
      Sums* sums = kInBf16 ? sums_ + first / 8 : unscaled;
#pragma unroll
      for (uint32_t part = 0; part < kDepth / 16; ++part) {
        for (uint32_t half = 0; half < 2; ++half) {
          const Words<2> row = operand<RowFormat>(16 * part, 1.0F, [&](uint32_t vector) {
            return &from.row(first + 8 * half + threadIdx.x % 32 / 4, vector);
          });
          for (uint32_t i = 0; i < kLaneChannels; i += 2)
            ptx::multiply_add<kInBf16>(sums[half][i], sums[half][i + 1], weights[part][i],
                                       weights[part][i + 1], row);
        }
      }
      for (uint32_t i = 0; !kInBf16 && i < 4 * kLaneChannels; ++i)
        sums_[first / 8 + i / 8][i / 2 % 4][i % 2] += unscaled[i / 8][i / 2 % 4][i % 2] * scales[i / 2 % 4];
    }
  }

  const Matrix<RowFormat>& x_;
  const Matrix<WeightFormat>& weight_;
  int64_t first_row_;
  int64_t first_channel_;  // Among those of all experts.
  uint32_t rows_;
  uint32_t channels_;
  Sums sums_[kTileRows / 8] = {};
};

/// The rows of one tile, which are none past the last.
struct TileRows {
  uint32_t expert;
  int64_t first;
  uint32_t count;

  /// Numbers only the tiles that have rows. Their blocks then come first, and spread evenly over the SMs.
  __device__ static TileRows find(const Groups& groups, uint32_t index) {
    const uint32_t lane = threadIdx.x % 32;
    for (uint32_t expert = 0; expert < groups.count; expert += 32) {
      const Rows rows = expert + lane < groups.count ? groups.of(expert + lane) : Rows{};
      const uint32_t tiles =
          ceil_div<int64_t>(protocol::greater<int64_t>(rows.end - rows.begin, 0), kTileRows);
      uint32_t total = 0;
      const uint32_t start = cuda::Machine::running_sum_as(tiles, total);
      const uint32_t owner = __popc(__ballot_sync(kAllLanes, start + tiles <= index));
      if (owner < 32) {
        const int64_t first = __shfl_sync(kAllLanes, rows.begin + (index - start) * kTileRows, owner);
        const int64_t left = __shfl_sync(kAllLanes, rows.end, owner) - first;
        return {expert + owner, first, static_cast<uint32_t>(protocol::lesser<int64_t>(left, kTileRows))};
      }
      index -= total;
    }
    return {};
  }
};

template <class RowFormat, class WeightFormat>
__global__ void __launch_bounds__(kThreads, 2)
    few_rows_kernel(Groups groups, Matrix<RowFormat> x, Matrix<WeightFormat> weight, Matrix<Bf16> out) {
  const uint32_t across = ceil_div(out.width, kTileChannels);
  const TileRows rows = TileRows::find(groups, blockIdx.x / across);
  if (rows.count == 0) return;
  const uint32_t column = blockIdx.x % across * kTileChannels;
  Tile<RowFormat, WeightFormat> tile(x, weight, rows.first, rows.count,
                                     int64_t{rows.expert} * out.width + column, out.width - column);
  tile.multiply();
  tile.store(out, column);
}

}  // namespace

void multiply_few_rows(const Scaled& x, const Scaled& weight, const Tensor& ends, const Tensor& out,
                       Stream stream) {
  const Groups groups(ends, x.values);
  if (groups.empty()) return;
  const Checker check("ExpertParallelMoE", x.values.device);
  check.tensor("out", out, {kBFloat16}, {groups.rows, Checker::kAny});
  check.tensor("weight", weight.values, {}, {groups.count, out.shape[1], x.values.shape[1]});
  const int64_t most_tiles = std::min(groups.rows, groups.count + groups.rows / kTileRows);
  const dim3 grid(most_tiles * ceil_div<int64_t>(out.shape[1], kTileChannels));
  const auto multiply = [&]<class RowFormat, class WeightFormat>(RowFormat, WeightFormat) {
    Launch{out.device, stream, grid, kThreads, kSharedBytes}(
        few_rows_kernel<RowFormat, WeightFormat>, groups, Matrix<RowFormat>(x), Matrix<WeightFormat>(weight),
        Matrix<Bf16>({out, {}}));
  };
  if (x.values.dtype == kFloat8E4M3)
    return with_format<E4m3>("weight", weight.values, [&](E4m3 format) { multiply(format, format); });
  with_format<Bf16>("x", x.values, [&](Bf16 rows) {
    with_format<Bf16, E4m3>("weight", weight.values, [&](auto format) { multiply(rows, format); });
  });
}

}  // namespace tokenferry::layer
