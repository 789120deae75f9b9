// The kernels of `tokenferry.nn`, on GPUs only. Like unstable.hpp, this may change in any release.
//
// Rows lie in consecutive groups, one for each expert, and int32 `ends` has the end of each group. Rows past
// the last group, and the weights of experts that got no rows, are neither read nor written. Tensors are
// dense, their widths are multiples of 8, and they start at multiples of 16 bytes, or 32 in FP32.
#pragma once

#include <cstdint>

#include "tokenferry/tensor.hpp"

namespace tokenferry::layer {

inline constexpr std::int64_t kMaxWidth = 32768;
/// Groups that are transposed start at multiples of this many rows.
inline constexpr int kGroupAlignment = 16;
/// Afterwards they start at multiples of this many, which is a line of L2.
inline constexpr int kGroupPadding = 128;

/// Rows `[rows, width]` or weights `[experts, rows, width]`. E4M3 values have a float32 scale for each row,
/// for every 128 values of a row, or for each block of 128 x 128. Other values have none.
struct Scaled {
  Tensor values;
  Tensor scales;
};

/// `silu(gate) * up * weights[row]`, in the dtype of `gate_up`, or from BF16 as in `cast_rows`.
void swiglu(const Tensor& gate_up, const Tensor& weights, const Tensor& ends, const Scaled& out,
            Stream stream);
void swiglu_backward(const Tensor& gate_up, const Tensor& weights, const Tensor& ends, const Tensor& grad,
                     const Scaled& grad_gate_up, const Tensor& grad_weights, Stream stream);

/// From BF16 or E4M3 to E4M3, under the least power of two that fits each row; or from E4M3 to a wider dtype.
void cast_rows(const Scaled& source, const Tensor& ends, const Scaled& out, Stream stream);

/// Transposes to E4M3, with such a scale for each column of each group. `peaks` is zero, and shaped like the
/// scales. Group g of rows then ends at `(ends[g] / kGroupPadding + g + 1) * kGroupPadding`: zeros fill it,
/// so none is empty.
void cast_columns(const Scaled& source, const Tensor& ends, const Tensor& peaks, const Scaled& out,
                  Stream stream);

/// `x[group] @ weight[expert].T` in BF16, for groups so small that reading the weights takes longest. Both
/// are BF16 or E4M3, or only the weights are E4M3. A row of `x` has one scale. Widths are multiples of 16.
void multiply_few_rows(const Scaled& x, const Scaled& weight, const Tensor& ends, const Tensor& out,
                       Stream stream);

}  // namespace tokenferry::layer
