#include "tokenferry/multihot.hpp"

#include <algorithm>
#include <cstdint>

#include "base/checks.hpp"
#include "extras/multihot_slots.hpp"

namespace tokenferry::multihot {
namespace {

constexpr DType kInt8{0, 8};
constexpr DType kInt16{0, 16};

/// Checks what both directions have in common.
Checker check_operands(const Tensor& indices, const Tensor& probs, const Tensor& dense) {
  const Checker check("indices_to_multihot", indices.device);
  check.tensor("indices", indices, {kInt64, kInt32, kInt16, kInt8, kUInt8}, {Checker::kAny, Checker::kAny});
  check.tensor("probs", probs, {}, {indices.shape[0], indices.shape[1]});
  check.tensor("dense", dense, {probs.dtype}, {indices.shape[0], Checker::kAny});
  const int bits = probs.dtype.bits;
  check.require(bits == 8 || bits == 16 || bits == 32 || bits == 64, "probs has ", bits,
                " bits per element; expected 8, 16, 32 or 64");
#ifndef TOKENFERRY_WITH_CUDA
  check.require(indices.device == kCpu, "indices is on a GPU, but this build has no CUDA backend");
#endif
  return check;
}

template <class Index, class Bits>
void scatter_rows(Matrix<Index> indices, Matrix<Bits> probs, std::int64_t rows, std::int64_t experts,
                  bool* chosen, Bits* dense) {
  std::fill_n(chosen, rows * experts, false);
  std::fill_n(dense, rows * experts, Bits{0});
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t slot = 0; slot < indices.columns; ++slot) {
      const std::int64_t id{indices(row, slot)};
      if (id < 0 || id >= experts) continue;
      chosen[(row * experts) + id] = true;
      dense[(row * experts) + id] = probs(row, slot);
    }
  }
}

template <class Index, class Bits>
void gather_rows(Matrix<Index> indices, Matrix<Bits> dense, std::int64_t rows, Bits* probs) {
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t slot = 0; slot < indices.columns; ++slot) {
      probs[(row * indices.columns) + slot] = gathered(indices, dense, row, slot);
    }
  }
}

}  // namespace

void scatter(const Tensor& indices, const Tensor& probs, const Tensor& chosen, const Tensor& dense,
             [[maybe_unused]] Stream stream) {
  const Checker check = check_operands(indices, probs, dense);
  const std::int64_t rows = dense.shape[0];
  const std::int64_t experts = dense.shape[1];
  check.tensor("chosen", chosen, {kBool}, {rows, experts});
  if (rows == 0 || experts == 0) return;
  check.dense("chosen", chosen);
  check.dense("dense", dense);
#ifdef TOKENFERRY_WITH_CUDA
  if (indices.device != kCpu) {
    launch_scatter(indices, probs, chosen, dense, stream);
    return;
  }
#endif
  with_types(indices.dtype, probs.dtype, [&]<class Index, class Bits>(Index, Bits) {
    scatter_rows(Matrix<Index>(indices), Matrix<Bits>(probs), rows, experts, chosen.as<bool>(),
                 dense.as<Bits>());
  });
}

void gather(const Tensor& indices, const Tensor& dense, const Tensor& probs, [[maybe_unused]] Stream stream) {
  const Checker check = check_operands(indices, probs, dense);
  if (probs.shape[0] == 0 || probs.shape[1] == 0) return;
  check.dense("probs", probs);
#ifdef TOKENFERRY_WITH_CUDA
  if (indices.device != kCpu) {
    launch_gather(indices, dense, probs, stream);
    return;
  }
#endif
  with_types(indices.dtype, probs.dtype, [&]<class Index, class Bits>(Index, Bits) {
    gather_rows(Matrix<Index>(indices), Matrix<Bits>(dense), probs.shape[0], probs.as<Bits>());
  });
}

}  // namespace tokenferry::multihot
