// Tables in host memory, one per rank, from which any rank fetches rows.
#pragma once

#include <cstdint>
#include <limits>

#include "tokenferry/group.hpp"

namespace tokenferry::engram {

struct Options {
  /// The most bytes of rows in one fetch. Across nodes, as much host memory is set aside.
  std::int64_t fetch_bytes = 0;
  /// Refuses a larger table.
  std::int64_t table_bytes = std::numeric_limits<std::int64_t>::max();
};

/// Collective, and the host waits. Copies `rows`, dense `[entries, hidden]` with the same shape on all ranks,
/// from the group's device or the CPU.
void write(Group& group, const Tensor& rows, const Options& options, Stream stream = nullptr);

struct Operands {
  Tensor indices;     // int32 or int64 `[T, P]`: index i is row i % entries of rank i / entries.
  Tensor out;         // Dense `[T, P * hidden]`.
  Tensor scales;      // Optional, `[ranks * entries, S]` with four-byte elements, on the group's device.
  Tensor out_scales;  // `[T, P * S]`.
};

/// Starts a fetch, in which no other rank takes part, and returns its ticket. `out` must live until `finish`
/// or the next fetch or write.
std::int64_t fetch(Group& group, const Operands& operands, Stream stream = nullptr);

/// Waits, in stream order, for the rows from other nodes.
void finish(Group& group, std::int64_t ticket, Stream stream = nullptr);

}  // namespace tokenferry::engram
