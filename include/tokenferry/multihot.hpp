// Expert ids and their weights as a boolean map and dense weights, and back.
//
// Ids outside [0, experts) are skipped, and of a row's repeated ids the last one counts. Inputs may have any
// strides; outputs are row-major and written in full. Values are copied bit for bit.
#pragma once

#include "tokenferry/tensor.hpp"

namespace tokenferry::multihot {

/// `indices` and `probs` are [rows, top_k]; `chosen` (bool) and `dense` are [rows, experts].
void scatter(const Tensor& indices, const Tensor& probs, const Tensor& chosen, const Tensor& dense,
             Stream stream = nullptr);

/// The gradient of `scatter`: each slot that counts gets its expert's value, and every other slot 0.
void gather(const Tensor& indices, const Tensor& dense, const Tensor& probs, Stream stream = nullptr);

}  // namespace tokenferry::multihot
