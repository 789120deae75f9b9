// Tables in host memory, one per rank, from which any rank fetches rows. kernels/extras/fetch.hpp has the
// protocol.
#pragma once

#include "runtime/engine.hpp"

namespace tokenferry::engram {

/// Collective, and the host waits. Copies `rows`, `[entries, hidden]` on the group's device or the CPU, which
/// may take up to `table_budget` bytes. A fetch may then return up to `result_budget`.
void write(Engine& engine, const Tensor& rows, std::int64_t table_budget, std::int64_t result_budget,
           Stream stream);

struct Operands {
  Tensor indices;     // [T, P]: index i is row i % entries of rank i / entries.
  Tensor out;         // [T, P * hidden]
  Tensor scales;      // Optional, [ranks * entries, S] of four bytes.
  Tensor out_scales;  // [T, P * S]
};

/// Starts a fetch and returns its ticket. `out` must live until `finish` or the next fetch or write.
std::int64_t fetch(Engine& engine, const Operands& operands, Stream stream);
/// Waits, in stream order, for the rows from other nodes.
void finish(Engine& engine, std::int64_t ticket, Stream stream);

}  // namespace tokenferry::engram
